"""The frozen model of Surrogate."""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from itcore.surrogate.predict import Predictor
from itcore.surrogate.uncertainty import convert_std
from itnet.runtime.frozen import Frozen
from itnet.runtime.surrogate.inputs import read_inputs
from itnet.runtime.surrogate.output_layer import iter_product_blocks
from itnet.runtime.surrogate.runs import Domain, Runs, Validation
from itnet.runtime.surrogate.transform import DataTransform, apply_power, differentiate_inverse_power
from itnet.runtime.surrogate.uncertainty import ErrorModel
from itnet.runtime.table import Columns, Table, iter_row_blocks
from itnet.runtime.threads import map_in_threads

MAX_MAGNITUDE = np.float64(1e100)  # its square does not overflow
MAX_ROUND_OFF, ROUND_OFF_FRACTION = 2e-4, 2e-3  # of the outputs' deviation, and of their held-out error
MAX_JOINT_ROWS = 2000  # for sample_y, which factorizes their covariance
MAX_SAMPLED_VALUES = 1 << 28
STD_BLOCK_CELLS = 1 << 18


class Errors(NamedTuple):
    """Root-mean-square errors. All but `target` are in the units of Y.

    Without transforms, clipping, weights or missing values, data**2 = truncation**2 + network**2.

    Attributes
    ----------
    data : float
        Predictions against Y.
    truncation : float
        Y against its projection on the components.
    network : float
        Predictions against that projection.
    target : float
        The last units against their targets.

    Examples
    --------
    >>> import numpy as np
    >>> import itnet
    >>> X = np.random.default_rng(0).random((20, 2))
    >>> y = 2 * X[:, 0] + X[:, 1]
    >>> surrogate = itnet.Surrogate().fit(X, y)
    >>> round(surrogate.errors(X, y + 0.5).data, 1)
    0.5
    """

    data: float
    truncation: float
    network: float
    target: float


class KernelExpansion(Frozen):
    """The posterior mean of a Gaussian process for consecutive targets: a weighted sum of kernels at `points`."""

    first_target: int
    is_squared_exponential: bool  # or else Matern 5/2
    inverse_length_scale: np.ndarray  # (n_inputs,)
    points: np.ndarray  # (n_points, n_inputs)
    coefficients: np.ndarray  # (n_points, n_targets)

    def validate(self) -> None:
        self.check_array("inverse_length_scale", None)
        self.check_array("points", None, len(self.inverse_length_scale))
        self.check_array("coefficients", len(self.points), None)


class Emulator(Frozen):
    """Predicts a simulator's outputs. The targets are the mean of `nets` plus the `expansions`.

    Methods match columns by name, and return a DataFrame for a DataFrame. `threads=0` uses the default count.

    Examples
    --------
    >>> import numpy as np
    >>> import itnet
    >>> X = np.linspace(1, 2, 12)[:, None]
    >>> model = itnet.Surrogate().fit(X, X[:, 0] ** 2).model_
    >>> model.predict([[1.5]]).round(2)
    array([2.25])
    """

    columns: Columns
    low: np.ndarray  # of each input in training
    high: np.ndarray
    data_transform: DataTransform
    sizes: tuple[int, ...]
    silu: bool
    sigmoid_output: bool
    nets: np.ndarray  # (n_nets, n_weights), in the layout of itcore.surrogate.perceptron; n_nets can be 0
    expansions: tuple[KernelExpansion, ...]
    is_1d_output: bool
    is_float32: bool  # the dtype of Y in training
    error_model: ErrorModel | None = None
    validation: Validation | None = None
    domain: Domain | None = None
    runs: Runs | None = None  # only in a file that was saved with keep_runs=True
    output_name: str | None = None  # of a one-dimensional Y
    is_log_uniform: np.ndarray | None = None  # whether each input was, in training

    def validate(self) -> None:
        self.check_array("low", self.columns.count)
        self.check_array("high", self.columns.count)
        self.check_array("nets", None, None)
        n_features, n_outputs = len(self.data_transform.centre), self.data_transform.layer.columns.count
        self.check_condition(len(self.categories) == self.columns.count, "the encoding must cover every input")
        self.check_condition(self.sizes[:1] == (n_features,), "sizes[0] must equal the feature count")
        self.check_condition(
            not self.is_1d_output or n_outputs == 1, f"is_1d_output requires 1 output, not {n_outputs}"
        )
        if self.is_log_uniform is not None:
            self.check_array("is_log_uniform", self.columns.count, kind="b")
        self.check_condition(not self.validation or len(self.validation.output_rmse) == n_outputs, "invalid validation")
        if self.error_model:
            shape = self.error_model.points.shape[1], len(self.error_model.residual_scale)
            self.check_condition(shape == (n_features, n_outputs), "error_model has other features or outputs")
        self.check_condition(not self.domain or len(self.domain.whitening) == n_features, "domain has other features")
        if self.runs:
            shape = self.runs.inputs.shape[1], self.runs.outputs.shape[1]
            self.check_condition(shape == (self.columns.count, n_outputs), "runs have other inputs or outputs")
        self._output_predictor  # noqa: B018  (its constructor validates the other shapes)

    @cached_property
    def categories(self) -> tuple[tuple[str, ...], ...]:
        """The labels of each input, or () for a numeric input."""
        return self.data_transform.input_encoding.categories

    def remove_runs(self) -> Emulator:
        """Return a copy without the training data that no method needs."""
        return dataclasses.replace(self, runs=None, validation=self.validation and self.validation.remove_values())

    def read_inputs(self, X: Any) -> Table:
        return read_inputs(X, self.categories, self.columns)

    def predict(self, X: Any, threads: int = 0, *, return_std: bool = False) -> Any:
        """The outputs, (rows, outputs), or (rows,) if Y was one-dimensional; with `return_std`, also their errors."""
        table = self.read_inputs(X)
        outputs = self.predict_table(table, threads)
        if not return_std:
            return self._wrap_outputs(table, outputs)
        return self._wrap_outputs(table, outputs), self._wrap_outputs(table, self.compute_std(table.values, outputs))

    def predict_table(self, table: Table, threads: int = 0) -> np.ndarray:
        """The outputs, (rows, outputs), for the result of `read_inputs`."""
        is_float32 = table.values.itemsize == 4
        dtype = np.float32 if is_float32 and self.is_float32 else np.float64
        return self._run_kernel(self._output_predictor.predict, table, dtype, threads, is_float32)

    def predict_targets(self, X: Any, threads: int = 0) -> Any:
        """The activations of the last units at the inputs `X`, before the output layer: (rows, components)."""
        table = self.read_inputs(X)
        return table.wrap_rows(self.predict_table_targets(table, threads))

    def predict_table_targets(self, table: Table, threads: int = 0) -> np.ndarray:
        return self._run_kernel(self._target_predictor.predict, table, np.float64, threads)

    def get_error_model(self) -> ErrorModel:
        if self.error_model is None:
            raise ValueError(
                "this surrogate has no estimate of its error, which needs a completed fit with solver='auto' on at "
                "least 5 runs. A model from a format-1 file must be fitted again"
            )
        return self.error_model

    def locate_rows(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the scaled features, and each row's distance beyond the inputs' bounds in units of their ranges."""
        features = self.data_transform.scale_inputs(X)
        if not self.exceeds_bounds(X, 0).any():
            return features, np.zeros(len(X))
        span = np.ptp(self.data_transform.scale_inputs(np.array([self.low, self.high])), axis=0)
        excess = features - self.data_transform.scale_inputs(np.clip(X, self.low, self.high))
        return features, np.linalg.norm(excess / np.where(span > 0, span, 1), axis=1)

    def compute_std(self, X: np.ndarray, outputs: np.ndarray, threads: int = 1) -> np.ndarray:
        """The standard deviation of the error of `outputs`, the prediction for rows of numbers and category codes.

        More `threads` help only while the BLAS is limited to one.
        """
        error_model, std = self.get_error_model(), np.empty_like(outputs)

        def compute_block(block: slice) -> None:
            error_model.compute_std(*self.locate_rows(X[block]), out=std[block])
            convert_std(std[block], outputs[block], self.data_transform.exponents)

        blocks = iter_product_blocks(len(X), outputs.shape[1] + len(error_model.residuals), STD_BLOCK_CELLS)
        map_in_threads(compute_block, list(blocks), threads)
        return std

    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0, threads: int = 0) -> np.ndarray:
        """Draw plausible outputs: (rows, outputs, n_samples), or (rows, n_samples) if Y was one-dimensional."""
        error_model, table, transform = self.get_error_model(), self.read_inputs(X), self.data_transform
        if not isinstance(n_samples, Integral) or n_samples < 1:
            raise ValueError(f"n_samples={n_samples!r} must be a positive integer")
        n_rows, n_outputs = len(table.values), transform.layer.columns.count
        if n_rows > MAX_JOINT_ROWS or n_rows * n_outputs * n_samples > MAX_SAMPLED_VALUES:
            raise ValueError(
                f"sample_y got {n_rows:,} rows of {n_outputs:,} outputs and n_samples={n_samples:,}; the limits of "
                f"one call are {MAX_JOINT_ROWS:,} rows and {MAX_SAMPLED_VALUES:,} values"
            )
        mean = apply_power(self.predict_table(table, threads), transform.exponents)
        rng = np.random.default_rng(random_state)
        samples = error_model.sample_errors(*self.locate_rows(table.values), n_samples, rng)
        for sample in samples:
            sample[:] = transform.invert_power(mean + sample)
        samples = np.moveaxis(samples, 0, 2)
        return samples[:, 0] if self.is_1d_output else samples

    def jacobian(self, X: Any, threads: int = 0) -> np.ndarray:
        """The derivatives of `predict`: (rows, outputs, inputs), or (rows, inputs) if Y was one-dimensional."""
        table, transform = self.read_inputs(X), self.data_transform
        dtype = np.float32 if table.values.itemsize == 4 and self.is_float32 else np.float64
        jacobian = self._run_kernel(self._output_predictor.compute_jacobian, table, dtype, threads)
        if transform.has_logarithmic_output or (transform.floor == 0).any():
            outputs = self.predict_table(table, threads)
            derivatives = differentiate_inverse_power(outputs, transform.exponents) * (outputs > transform.floor)
            jacobian *= derivatives[:, :, None]
        jacobian = transform.input_encoding.convert_jacobian(jacobian, table.values)
        if table.order is not None:
            jacobian = jacobian[:, :, np.argsort(table.order)]
        return jacobian[:, 0] if self.is_1d_output else jacobian

    def outside_range(self, X: Any, margin: float = 0.0) -> Any:
        """For each cell, whether it lies beyond its input's training range by more than `margin` of that range.

        A row within every range is marked whole if no run is near it, or if the nearest run failed.
        """
        table = self.read_inputs(X)
        is_outside = self.exceeds_bounds(table.values, margin)
        if self.domain:
            rows = np.flatnonzero(~is_outside.any(axis=1))
            features = self.data_transform.scale_inputs(table.values[rows])
            is_uncovered = self.domain.find_remote_rows(features, margin) | self.domain.find_failing_rows(features)
            is_outside[rows[is_uncovered]] = True
        return table.wrap_cells(is_outside)

    def exceeds_bounds(self, X: np.ndarray, margin: float) -> np.ndarray:
        tolerance = margin * (self.high - self.low)
        return ~((self.low - tolerance <= X) & (self.high + tolerance >= X))

    def errors(self, X: Any, Y: Any, threads: int = 0) -> Errors:
        """The error at the inputs `X` against the known outputs `Y`, and its parts. Missing values are ignored."""
        inputs, outputs = self.read_inputs(X), self.data_transform.layer.columns.read(convert_to_2d(Y))
        check_runs(inputs, outputs, self.data_transform.is_logarithmic)
        layer, squares, counts = self.data_transform.layer, np.zeros(4), np.zeros(4)
        for block in iter_row_blocks(*outputs.values.shape):
            expected, rows = outputs.values[block], Table(inputs.values[block])
            predicted = self.predict_table(rows, threads).astype(float)
            targets = layer.encode(self.data_transform.scale_outputs(expected))
            projected = self.data_transform.decode_targets(targets)
            projected[np.isnan(expected)] = np.nan
            target_errors = self.predict_table_targets(rows, threads) - targets
            for part, error in enumerate(
                (predicted - expected, projected - expected, predicted - projected, target_errors)
            ):
                squares[part] += np.nansum(error**2)
                counts[part] += np.count_nonzero(~np.isnan(error))
        if not counts.all():
            raise ValueError("Y has no observed values")
        return Errors(*np.sqrt(squares / counts).tolist())

    def _wrap_outputs(self, table: Table, outputs: np.ndarray) -> Any:
        return table.wrap_rows(outputs[:, 0] if self.is_1d_output else outputs, self.data_transform.layer.columns)

    def _run_kernel(self, kernel: Callable[..., tuple[np.ndarray, int]], inputs: Table, *arguments: Any) -> np.ndarray:
        features = self.data_transform.input_encoding.expand_categories(inputs.values)
        result, n_invalid_rows = kernel(features, *arguments)
        if n_invalid_rows:
            check_inputs(inputs)
            raise ValueError("X holds a value too far outside the training range to compute with")
        return result

    @cached_property
    def _output_predictor(self) -> Predictor:
        transform, layer = self.data_transform, self.data_transform.layer
        magnitude = np.abs(layer.matrix).max() or 1.0  # factored out to avoid float32 overflow
        scale, offset = magnitude / transform.sqrt_output_weight, layer.bias / transform.sqrt_output_weight
        power = np.where(transform.exponents == 0.5, 2.0, transform.exponents)
        return self._create_predictor(layer.matrix / magnitude, scale, offset, transform.floor, power)

    @cached_property
    def _target_predictor(self) -> Predictor:
        ones = np.ones(self.sizes[-1])
        return self._create_predictor(np.diag(ones), ones, 0 * ones, -np.inf * ones, ones)

    @property
    def _max_round_off(self) -> float:
        """For an expansion in float32: far below the held-out error of nine tenths of the outputs."""
        errors = np.sort(self.validation.output_relative_error) if self.validation else np.empty(0)
        errors = errors[errors > 0]
        return min(MAX_ROUND_OFF, ROUND_OFF_FRACTION * errors[len(errors) // 10]) if len(errors) else 0.0

    def _create_predictor(self, *last_layer: np.ndarray) -> Predictor:
        network = self.sizes, self.silu, self.sigmoid_output, self.nets, self.expansions
        transform, encoding = self.data_transform, self.data_transform.input_encoding
        options: list[Any] = [encoding.log_scale[encoding.sources], self._max_round_off]
        return Predictor(*network, transform.centre, transform.inverse_scale, *last_layer, *options)


def convert_to_2d(Y: Any) -> Any:
    """Return a one-dimensional Y as a single column, and any other Y unchanged."""
    if hasattr(Y, "to_frame"):
        return Y.to_frame()
    Y = Y if hasattr(Y, "shape") else np.asarray(Y)
    return Y[:, None] if len(Y.shape) == 1 else Y


def check_inputs(inputs: Table, first_row: int = 0) -> None:
    _check_values(inputs, first_row, lambda block: ~np.isfinite(block), "X", "inputs must not be NaN or infinity")


def check_runs(inputs: Table, outputs: Table, is_logarithmic: np.ndarray, first_row: int = 0) -> None:
    """Raise ValueError for invalid training data. Row numbers in messages start at `first_row`."""
    if len(inputs.values) != len(outputs.values):
        raise ValueError(
            f"X has {len(inputs.values)} rows but Y has {len(outputs.values)}: the row counts must be equal"
        )
    check_inputs(inputs, first_row)
    requirement = f"infinity and values beyond {MAX_MAGNITUDE:g} cannot be learned"
    _check_values(inputs, first_row, lambda block: np.abs(block) > MAX_MAGNITUDE, "X", requirement)
    _check_values(
        outputs,
        first_row,
        lambda block: np.abs(block) > MAX_MAGNITUDE,
        "Y",
        f"{requirement}; use NaN for a missing value",
    )
    if is_logarithmic.any():
        _check_values(
            outputs, first_row, lambda block: (block <= 0) & is_logarithmic, "Y", "log scaling needs positive values"
        )


def _check_values(
    table: Table, first_row: int, find_invalid: Callable[[np.ndarray], np.ndarray], name: str, requirement: str
) -> None:
    for block in iter_row_blocks(*table.values.shape):
        if (is_invalid := find_invalid(table.values[block])).any():
            row, column = np.argwhere(is_invalid)[0] + (block.start, 0)
            label = first_row + row if table.frame is None else table.frame.index[row]
            cell = f"{table.describe_column(column)} of {name} holds {table.values[row, column]} in row {label}"
            raise ValueError(f"{cell}: {requirement}")
