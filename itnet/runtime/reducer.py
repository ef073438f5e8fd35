"""The frozen model of ITNet and MaskedPCA."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from itcore.imputation.impute import ImputationKernel
from itcore.network.float64 import Float64Projector
from itcore.network.projection import MAX_SCALED_VALUE, Projector
from itcore.preprocessing.sampling import compute_column_statistics
from itnet.runtime.angles import NO_ANGLES, Angles
from itnet.runtime.frozen import Frozen
from itnet.runtime.imputation.noise_model import NoiseModel
from itnet.runtime.network.net import Net
from itnet.runtime.scaling import Scaling
from itnet.runtime.table import Columns, Table, iter_row_blocks

MAX_CELLS_PER_CALL = 1 << 19  # bounds the duration of a kernel call, and so the latency of Ctrl-C


class Reducer(Frozen):
    """A network with its columns and scaling. Methods take arrays or DataFrames; `n_threads=0` uses all allowed.

    `scaling`, `net` and `noise` work on rows with encoded `angles`. `bounds` has shape (2, n_features).

    Examples
    --------
    >>> import itnet
    >>> X = itnet.datasets.air_heater(100)
    >>> model = itnet.MaskedPCA(3).fit(X).model_
    >>> model.transform(X[:1]).shape
    (1, 3)
    """

    columns: Columns
    scaling: Scaling
    net: Net
    explained_variance_ratio: np.ndarray
    angles: Angles = NO_ANGLES
    noise: NoiseModel | None = None
    bounds: np.ndarray | None = None
    n_samples_seen: int = 0  # 0 if unknown
    residual_rms: np.ndarray | None = None  # of each output, in its own units; only updates record it

    def validate(self) -> None:
        n_outputs = self.columns.count + len(self.angles)
        self.scaling.check_array("scale", n_outputs)
        self.check_condition(self.net.n_outputs == n_outputs, f"net must have {n_outputs=}")
        self.check_condition((self.angles.columns < self.columns.count).all(), "angles.columns is out of range")
        if self.noise is not None:
            self.noise.scaling.check_array("scale", n_outputs)
        self.check_array("explained_variance_ratio", self.net.n_inputs)
        if self.residual_rms is not None:
            self.check_array("residual_rms", n_outputs)
        self.check_condition(self.n_samples_seen >= 0, "n_samples_seen must not be negative")
        if self.bounds is not None:
            self.check_array("bounds", 2, self.columns.count, finite=False)
            self.check_condition((self.bounds[0] <= self.bounds[1]).all(), "bounds[0] must not exceed bounds[1]")

    @cached_property
    def _projector(self) -> Projector:
        return self.net.create_projector(self.scaling.centre, self.scaling.scale)

    @cached_property
    def _float64_projector(self) -> Float64Projector:
        return self.net.create_float64_projector(self._projector)

    def _get_projector(self, values: np.ndarray) -> Projector | Float64Projector:
        return self._float64_projector if values.itemsize == 8 else self._projector

    def _project_block(self, table: Table, n_threads: int, block: slice = slice(None)) -> np.ndarray:
        rows = self.angles.encode_angles(table.values[block])
        latent = np.empty((len(rows), self.net.n_inputs), rows.dtype)
        try:
            return self._get_projector(rows).project(rows, latent, n_threads)
        except OverflowError:
            original = slice(self.columns.count)
            table.check_magnitude(
                MAX_SCALED_VALUE * self.scaling.scale[original], np.nan_to_num(self.scaling.centre[original])
            )
            raise

    def transform(self, X: Any, n_threads: int = 0) -> Any:
        """Return each row's least-squares latent variables; NaN if it has fewer observed values than components."""
        table = self.columns.read(X)
        return table.wrap_rows(self._project_block(table, n_threads))

    def reconstruct(self, X: Any, n_threads: int = 0, *, out: np.ndarray | None = None) -> Any:
        """Return each row's nearest point on the manifold, written to `out` (such as a memory map) if given."""
        table = self.columns.read(X)
        if out is None:
            return table.wrap_cells(self._reconstruct_block(table, slice(None), n_threads))
        out = prepare_output(table, out)
        for block in iter_row_blocks(*out.shape):
            out[block] = self._reconstruct_block(table, block, n_threads)
        return table.wrap_cells(out)

    def _reconstruct_block(self, table: Table, block: slice, n_threads: int) -> np.ndarray:
        return self.angles.decode_angles(self._decode_latent(self._project_block(table, n_threads, block), n_threads))

    def inverse_transform(self, Z: Any, n_threads: int = 0) -> Any:
        """Return the feature values at the latent variables `Z`."""
        table = Table(Z)
        return table.wrap_rows(
            self.angles.decode_angles(self._evaluate_at_latent(self._decode_latent, table, n_threads)), self.columns
        )

    def _decode_latent(self, latent: np.ndarray, n_threads: int) -> np.ndarray:
        out = np.empty((len(latent), self.net.n_outputs), latent.dtype)
        return self._get_projector(latent).decode(latent, out, n_threads)

    def jacobian(self, Z: Any, n_threads: int = 0) -> np.ndarray:
        """Return the derivatives of the features at `Z`, with shape (n_samples, n_features, n_components)."""
        table = Table(Z)
        derivatives = self._evaluate_at_latent(self._projector.jacobian, table, n_threads)
        if not len(self.angles):
            return derivatives
        return self.angles.decode_derivatives(derivatives, self._decode_latent(table.values, n_threads))

    def _evaluate_at_latent(self, kernel: Callable[..., np.ndarray], table: Table, n_threads: int) -> np.ndarray:
        if table.values.shape[1] != self.net.n_inputs:
            raise ValueError(f"Z has {table.values.shape[1]} columns, but the model has {self.net.n_inputs} components")
        try:
            return kernel(table.values, n_threads)
        except OverflowError:
            table.check_magnitude(MAX_SCALED_VALUE)
            raise

    def impute(
        self,
        X: Any,
        method: str = "conditional",
        return_std: bool = False,
        n_threads: int = 0,
        *,
        out: np.ndarray | None = None,
    ) -> Any:
        """Return `X` with missing values imputed and, if `return_std`, standard deviations. See `ITNet.impute`."""
        if method not in ("conditional", "projection"):
            raise ValueError(f"method must be 'conditional' or 'projection', not {method!r}")
        if method == "projection" and return_std:
            raise ValueError("method='projection' has no error bars: use the default method")
        table = self.columns.read(X)
        filled = prepare_output(table, out)
        std = np.zeros(filled.shape, filled.dtype) if return_std else None
        if method == "conditional":
            self.fill(table, filled, std, n_threads, guess=False)
        else:
            for block in iter_row_blocks(*filled.shape):
                rows = table.values[block]
                filled[block] = np.where(np.isnan(rows), self._reconstruct_block(table, block, n_threads), rows)
        return table.wrap_cells(filled) if std is None else (table.wrap_cells(filled), table.wrap_cells(std))

    def fill(
        self, table: Table, filled: np.ndarray, std: np.ndarray | None, n_threads: int, guess: bool
    ) -> tuple[int, int]:
        """Write the imputed `table` to `filled`, and the standard deviations into the zero-initialized `std`.

        Return the count and first index of rows with no usable value. They get the prior if `guess`, else stay NaN.
        """
        kernel = self._impute_with_angles if len(self.angles) else self._imputation_kernel.impute_rows
        n_empty_rows = first_empty_row = 0
        for block in iter_row_blocks(len(filled), self.columns.count, MAX_CELLS_PER_CALL):
            try:
                empty_rows = kernel(
                    table.values[block], filled[block], std if std is None else std[block], guess, n_threads
                )
            except OverflowError:
                table.check_magnitude()
                raise
            if empty_rows is not None:
                first_empty_row = first_empty_row if n_empty_rows else block.start + empty_rows[0]
                n_empty_rows += len(empty_rows)
        return n_empty_rows, first_empty_row

    def _impute_with_angles(
        self, values: np.ndarray, filled: np.ndarray, std: np.ndarray | None, guess: bool, n_threads: int
    ) -> np.ndarray | None:
        encoded = self.angles.encode_angles(values)
        encoded_std = None if std is None else np.zeros_like(encoded)
        empty_rows = self._imputation_kernel.impute_rows(encoded, encoded, encoded_std, guess, n_threads)
        filled[:] = np.where(np.isnan(values), self.angles.decode_angles(encoded), values)
        if std is not None and encoded_std is not None:
            std[:] = self.angles.decode_std(encoded_std, encoded)
        return empty_rows

    @cached_property
    def _imputation_kernel(self) -> ImputationKernel:
        return self._noise_model.build_kernel(self.bounds)

    @property
    def _noise_model(self) -> NoiseModel:
        if self.noise is None:
            raise ValueError("this model has no noise model: use method='projection'")
        return self.noise

    @property
    def replacement_rmse(self) -> np.ndarray:
        """Each sensor's held-out RMS error, in its own units, when estimated from the others. NaN if unknown."""
        return self.angles.decode_std(self._noise_model.replacement_rmse[None], np.ones((1, self.net.n_outputs)))[0]

    @property
    def replaceability(self) -> np.ndarray:
        """The fraction of each sensor's variance that the others explain on held-out rows, from 0 to 1."""
        sources, noise = self.angles.get_source_columns(self.columns.count), self._noise_model
        errors, variances = (np.bincount(sources, std**2) for std in (noise.replacement_rmse, noise.scaling.scale))
        return np.maximum(1 - errors / variances, 0)

    def score(self, X: Any, n_threads: int = 0) -> float:
        """Return the negative cross-validated RMS error of projection, in scaled units, masking each value once."""
        table = self.columns.read(X)
        squared_error = n_observed = 0.0
        for block in iter_row_blocks(len(table.values), self.columns.count, MAX_CELLS_PER_CALL):
            rows = self.angles.encode_angles(table.values[block])
            try:
                errors = self._projector.compute_holdout_errors(
                    rows, self.net.output_folds, np.empty(rows.shape, np.float32), n_threads
                )
            except OverflowError:
                self.transform(X)  # raises a ValueError that names the row and column
                raise
            count, _, sums = compute_column_statistics(errors, np.zeros(self.net.n_outputs))[:3] @ self.net.non_constant
            squared_error, n_observed = squared_error + sums, n_observed + count
        if not n_observed:
            raise ValueError("X has no observed values to score")
        return -float(np.sqrt(squared_error / n_observed))


def prepare_output(table: Table, out: np.ndarray | None) -> np.ndarray:
    """Return `out`, checked against the shape and dtype of `table`, or a new array if it is None."""
    shape, dtype = table.values.shape, table.values.dtype
    if out is None:
        return np.empty(shape, dtype)
    if not (isinstance(out, np.ndarray) and out.shape == shape and out.dtype == dtype and out.flags.writeable):
        raise ValueError(f"out must be a writable {dtype} array of shape {shape}")
    if table.order is not None:
        raise ValueError("with out, the columns of X must be in the order that the model was fitted on")
    return out
