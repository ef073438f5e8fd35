"""The training data of a network: sharded, validated, scaled and sampled."""

import functools
import math
import mmap
import warnings
from typing import Any, cast

import numpy as np

from itcore import tiles
from itnet.runtime.scaling import Scaling
from itnet.runtime.table import Columns, Table, describe_column, iter_row_blocks
from itnet.training.cluster import Cluster, can_distribute
from itnet.training.network.shard import NetworkRows, NetworkShard, Sample
from itnet.training.preprocessing import outliers
from itnet.training.preprocessing.scaling import compute_quantiles, merge_column_statistics
from itnet.training.shards import ShardGroup

SUBSAMPLE_ROWS = 2400
MAX_DEDUPLICATED_ROWS = 64
MAX_COLUMNS = 100_000
MAX_LOCAL_CELLS, MAX_CLUSTER_CELLS = 10**11, 10**13
SHARD_CELLS = 1 << 21  # per shard of a memory map, so that its packed rows fit in the processor's cache


def is_memory_mapped(array: Any) -> bool:
    return isinstance(array, mmap.mmap) or (isinstance(array, np.ndarray) and is_memory_mapped(array.base))


def is_non_constant(minimum: np.ndarray, maximum: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return whether each range exceeds the rounding error of a computed constant."""
    return maximum - minimum > max(1e-13, np.finfo(dtype).eps) * np.abs(maximum)


def quantize_rows(scaled: np.ndarray) -> np.ndarray:
    """Quantize scaled rows as the training passes do. Training amplifies a difference in the last bit."""
    return tiles.unpack(tiles.pack(scaled, threads=1, quantize=True), len(scaled))


def validate_weights(weights: Any, count: int, name: str) -> np.ndarray:
    weights = np.asarray(weights, float)
    if weights.shape != (count,):
        raise ValueError(f"{name} must have the shape ({count},), not {weights.shape}")
    for index in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))[:1]:
        raise ValueError(f"{name} must be finite and not negative, but entry {index} is {weights[index]}")
    if not weights.any():
        raise ValueError(f"{name} must not be all zero: at least one weight must be positive")
    return weights


def _check_size(shape: tuple[Any, ...], max_cells: int) -> None:
    """Sizes that are not known yet, such as a Dask DataFrame's row count, are skipped."""
    if math.prod(size for size in shape if isinstance(size, int)) > max_cells:
        raise ValueError(f"X has the shape {shape}, and the limit is {max_cells:.0e} values: fit a sample of its rows")


def _create_shard(
    weights: np.ndarray | None, block: Table, first_row: int, n_threads: int, resident: bool = True
) -> NetworkShard:
    block_weights = None if weights is None else weights[first_row : first_row + len(block.values)].copy()
    return NetworkShard(block.values, block_weights, first_row, resident, n_threads)


class TrainingData:
    """The rows of one fit, in `shards`. If rows were merged, `row_map` maps each input row to its index, or to -1."""

    def __init__(self, X: Any, row_weights: Any = None, n_threads: int = 0) -> None:
        self.n_threads = n_threads
        self.table: Table | None = None  # stays None if the rows are on a cluster
        self.row_map: np.ndarray | None = None
        if can_distribute(X):
            self._load_distributed(X, row_weights)
        else:
            _check_size(getattr(X, "shape", ()), MAX_LOCAL_CELLS)
            self._load_local(Table(X), row_weights)
        if self.n_input_rows == 1:
            raise ValueError("X has one row (1 sample), and a model needs at least two")

    def _load_local(self, table: Table, row_weights: Any) -> None:
        self.table, values = table, table.values
        self.columns, self.n_input_rows = table.columns, len(values)
        weights = None if row_weights is None else validate_weights(row_weights, len(values), "sample_weight")
        if len(values) <= MAX_DEDUPLICATED_ROWS:
            # Sort and merge duplicates, so that a weight of 2 gives exactly the fit of a repeated row.
            included = np.arange(len(values)) if weights is None else np.flatnonzero(weights)
            self.row_map = np.full(len(values), -1)
            values, self.row_map[included] = np.unique(values[included], axis=0, return_inverse=True)
            weights = np.bincount(self.row_map[included], None if weights is None else weights[included]).astype(float)
        weights = self._normalize_weights(weights, len(values))
        if is_memory_mapped(values):
            blocks = iter_row_blocks(len(values), self.columns.count, SHARD_CELLS)
            shards = [_create_shard(weights, Table(values[b]), b.start, self.n_threads, resident=False) for b in blocks]
            self.shards = cast(NetworkRows, ShardGroup(shards))
        else:
            self.shards = NetworkShard(values, weights, n_threads=self.n_threads)

    def _load_distributed(self, X: Any, row_weights: Any) -> None:
        if X.ndim != 2:
            raise ValueError("X must have two dimensions, with a row per sample")
        _check_size(X.shape, MAX_CLUSTER_CELLS)
        cluster = Cluster([X])
        self.columns, self.n_input_rows = cluster.head[0].columns, cluster.n_rows
        _check_size((self.n_input_rows, self.columns.count), MAX_CLUSTER_CELLS)
        weights = None if row_weights is None else validate_weights(row_weights, self.n_input_rows, "sample_weight")
        cluster.make_shards(functools.partial(_create_shard, self._normalize_weights(weights, self.n_input_rows)))
        self.shards = cast(NetworkRows, cluster)

    def _normalize_weights(self, weights: np.ndarray | None, count: int) -> np.ndarray | None:
        """Set `n_rows` to the number of rows of nonzero weight, and return weights that average 1 over them."""
        self.n_rows = count if weights is None else int(np.count_nonzero(weights))
        return None if weights is None else weights * (self.n_rows / weights.sum())

    def prepare(self, method: str | None, sensor_weights: Any, robust: bool, seed: int) -> None:
        """Validate the values, mask out-of-range outliers if `robust`, and fit the scaling.

        Networks train on rows of unit mean variance; `common_scale` is the factor that this adds to `method`.
        """
        if self.columns.count > MAX_COLUMNS:
            raise ValueError(f"X has {self.columns.count} columns, and the limit is {MAX_COLUMNS}: is it transposed?")
        self.seed, self.sampling = seed, (SUBSAMPLE_ROWS / self.n_rows, seed)  # the subsample's fraction and seed
        self.subsample = self.draw_sample(SUBSAMPLE_ROWS)
        finite = np.where(np.isfinite(self.subsample.values), self.subsample.values, np.nan)
        shift = np.nan_to_num(compute_quantiles(finite[:: max(1, len(finite) // 200)], 0.5)[0])
        count, mean, std, minimum, maximum = merge_column_statistics(self.shards.compute_statistics(shift), shift)
        if np.isinf(np.where(count > 0, [minimum, maximum], 0)).any():
            if self.table:  # the table has the caller's row labels
                self.table.check_magnitude()
            self.shards.check_magnitude(self.columns.names)
        unmasked_std = std
        self.outlier_bounds = outliers.compute_thresholds(finite if robust else finite[:1])
        if robust and self.shards.mask_out_of_range(self.outlier_bounds):
            self.subsample = self.draw_sample(SUBSAMPLE_ROWS)
            count, mean, std, minimum, maximum = merge_column_statistics(self.shards.compute_statistics(shift), shift)
        self.non_constant = is_non_constant(minimum, maximum, self.subsample.values.dtype)
        for column in np.flatnonzero(self.non_constant & ~((std > 0) & (std < np.inf)))[:1]:
            raise ValueError(
                f"{self.describe_column(column)} holds numbers too large or small to square; use NaN if missing"
            )
        if not self.non_constant.any():
            raise ValueError("no column of X varies, so there is nothing to learn")
        if empty := [self.describe_column(column) for column in np.flatnonzero(count == 0)]:
            warnings.warn(f"no readings in {', '.join(empty)}: left as NaN", UserWarning, stacklevel=4)

        scale = {"standard": std, "range": maximum - minimum, None: 1.0}[method]
        scale = np.where(self.non_constant, scale / np.sqrt(resolve_sensor_weights(sensor_weights, self.columns)), 1.0)
        self.common_scale = float(np.sqrt(np.mean((std / scale)[self.non_constant] ** 2)))
        centre = np.where(self.non_constant, mean, np.where(count > 0, minimum, np.nan))
        self.scaling = Scaling(
            centre, np.where(self.non_constant, scale * self.common_scale, np.fmax(1, 1e5 * (maximum - minimum)))
        )
        self.shards.set_scaling(self.scaling)
        self.n_observed = float(count[self.non_constant].sum())
        self.observed_fraction = count / self.n_rows
        self.is_complete = bool(np.allclose(count[self.non_constant], self.n_rows, rtol=1e-12))
        self.scaled_std = np.where(self.non_constant, std / self.scaling.scale, 0)
        with np.errstate(all="ignore"):  # the factor by which outliers inflated each standard deviation
            self.std_inflation = np.where(self.non_constant, np.fmin(unmasked_std / std, 1e3), 1)
        self.extremes = quantize_rows(
            np.where(self.non_constant, self.scaling.transform(np.array([minimum, maximum])), 0)
        ).astype(float)

    def draw_sample(self, n_rows: int, raw: bool = False) -> Sample:
        """Return about `n_rows` rows in table order, which a cluster's workers do not preserve."""
        parts = self.shards.draw_sample(n_rows / self.n_rows, self.seed, raw)
        return Sample.concatenate(sorted(parts, key=lambda part: part.row_indices[:1].tolist()))

    def describe_column(self, column: Any) -> str:
        return describe_column(self.columns.names or self.columns.labels, column)


def resolve_sensor_weights(weights: Any, columns: Columns) -> np.ndarray:
    """Return a positive weight per column, from None, an array, or a mapping whose default is 1."""
    if weights is None or hasattr(weights, "items"):
        specified = {} if weights is None else {columns.get_index(k, "sensor_weights"): w for k, w in weights.items()}
        weights = [specified.get(column, 1.0) for column in range(columns.count)]
    weights = validate_weights(weights, columns.count, "sensor_weights")
    for column in np.flatnonzero(weights == 0)[:1]:
        label = describe_column(columns.names, column)
        raise ValueError(f"sensor_weights is zero for {label}: drop it, or give it a small weight")
    return weights
