"""The affine map between a simulator's outputs and a net's targets: Eqs. 4-5 of the output-rotation paper."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from itcore.surrogate.ppca import centre_rows, solve_incomplete_rows
from itnet.runtime.frozen import Frozen
from itnet.runtime.table import Columns, Table, iter_row_blocks

BLOCK_CELLS = 1 << 16  # keeps the temporaries of a block in cache
MIN_BLOCK_ROWS = 16  # a product with fewer rows is limited by reading the matrix


def iter_product_blocks(n_rows: int, n_columns: int, cells: int = BLOCK_CELLS) -> Iterator[slice]:
    """Like `iter_row_blocks`, for rows that are multiplied by a matrix as wide as they are."""
    return iter_row_blocks(n_rows, n_columns, max(cells, MIN_BLOCK_ROWS * n_columns))


class OutputLayer(Frozen):
    """The model of RotatedPCA: targets = inverse_scale * (rotation @ components @ (outputs - mean)) + offset.

    Examples
    --------
    >>> import itnet
    >>> Y = itnet.datasets.air_heater(100)
    >>> layer = itnet.RotatedPCA(5).fit(Y).model_
    >>> layer.inverse_transform(layer.transform(Y)).shape
    (100, 44)
    """

    columns: Columns
    mean: np.ndarray
    components: np.ndarray  # P, (n_components, n_outputs)
    variance: np.ndarray  # along each component
    noise_variance: float  # per direction orthogonal to the components
    rotation: np.ndarray  # O
    inverse_scale: np.ndarray  # the diagonal of S
    offset: np.ndarray

    def validate(self) -> None:
        self.check_array("mean", self.columns.count)
        self.check_array("components", None, self.columns.count)
        n_components = len(self.components)
        self.check_array("rotation", n_components, n_components)
        for name in ("variance", "inverse_scale", "offset"):
            self.check_array(name, n_components)
        self.check_condition(
            n_components > 0 and (self.inverse_scale > 0).all(), "inverse_scale must be non-empty and positive"
        )

    @cached_property
    def matrix(self) -> np.ndarray:
        """M_L, (outputs, components)."""
        return np.einsum("ij,jn->ni", self.rotation / self.inverse_scale[:, None], self.components)

    @cached_property
    def bias(self) -> np.ndarray:
        """b_L."""
        return self.mean - (self.matrix * self.offset).sum(axis=1)

    @cached_property
    def _projector(self) -> PcaProjector:
        return PcaProjector(self.mean, self.components, self.variance, self.noise_variance)

    @cached_property
    def _encoder(self) -> np.ndarray:
        return np.ascontiguousarray(self.rotation.T * self.inverse_scale)

    @cached_property
    def _decoder(self) -> np.ndarray:
        return np.vstack([self.matrix.T, self.bias])

    def transform(self, Y: Any) -> Any:
        """Return the targets of `Y`. An incomplete row gets its posterior mean, and an all-NaN row gets NaN."""
        table = self.columns.read(Y)
        targets = np.empty((len(table.values), len(self.inverse_scale)))
        try:
            for block in iter_product_blocks(len(targets), self.columns.count):
                targets[block] = self.encode(table.values[block])
        except OverflowError:
            table.check_magnitude()
            raise
        return table.wrap_rows(targets)

    def inverse_transform(self, targets: Any) -> Any:
        """Return the outputs for `targets`: M_L targets + b_L."""
        table, n_components = Table(targets), len(self.inverse_scale)
        if table.values.shape[1] != n_components:
            raise ValueError(f"the targets have {table.values.shape[1]} columns; expected n_components={n_components}")
        outputs = np.empty((len(table.values), self.columns.count))
        for block in iter_product_blocks(*outputs.shape):
            augmented = np.ones((n_components + 1, block.stop - block.start))
            augmented[:n_components] = table.values[block].T
            np.matmul(augmented.T, self._decoder, out=outputs[block])
        return table.wrap_rows(outputs, self.columns)

    def encode(self, outputs: np.ndarray) -> np.ndarray:
        """`transform` for a block of validated rows."""
        targets = self._projector.compute_scores(outputs) @ self._encoder
        targets += self.offset
        return targets


class PcaProjector:
    """Projects rows on principal components. Incomplete rows get the posterior mean of probabilistic PCA."""

    def __init__(self, mean: np.ndarray, components: np.ndarray, variance: np.ndarray, noise_variance: float) -> None:
        self.mean, self.loadings = np.asarray(mean, float), np.ascontiguousarray(components.T, float)
        self.centre = np.einsum("n,ni->i", self.mean, self.loadings)
        min_variance = 1e-12 * variance.max() or 1.0
        self.prior_precision = np.diag(max(noise_variance, min_variance) / np.maximum(variance, min_variance))

    @cached_property
    def _whitening(self) -> np.ndarray:
        """W, such that W' N W = I for the normal matrix N of a complete row."""
        return np.linalg.inv(np.linalg.cholesky(self.loadings.T @ self.loadings + self.prior_precision).T)

    @cached_property
    def _whitened_loadings(self) -> np.ndarray:
        return self.loadings @ self._whitening

    def compute_scores(self, rows: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            scores = rows.astype(float, copy=False) @ self.loadings
        if np.isfinite(scores).all():
            scores -= self.centre
            return scores
        centred, pattern_hashes, has_infinity = centre_rows(rows, self.mean)
        if has_infinity:
            raise OverflowError("an output is infinite")
        scores = centred @ self.loadings
        incomplete = np.argsort(pattern_hashes)[len(rows) - np.count_nonzero(pattern_hashes) :]
        whitened = scores[incomplete] @ self._whitening
        solve_incomplete_rows(whitened, rows, incomplete, self._whitened_loadings)
        scores[incomplete] = whitened @ self._whitening.T
        return scores
