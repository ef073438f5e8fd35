"""A shard of simulator runs: rows of inputs with their outputs."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from itcore import tiles
from itcore.surrogate import minibatch, perceptron
from itcore.surrogate.covariance import compute_squared_distances
from itnet.runtime.surrogate.emulator import check_runs
from itnet.runtime.surrogate.output_layer import iter_product_blocks
from itnet.runtime.surrogate.transform import DataTransform
from itnet.training.preprocessing.splits import assign_interleaved_folds
from itnet.training.shards import Evaluation, FirstOrderShard, Shard
from itnet.training.surrogate.divergence import DIVERGED_GAP, DivergenceDetector, select_diverged_groups
from itnet.training.surrogate.gaussian_process import Sample

MIN_BATCH_TILES, MAX_BATCH_TILES, BATCHES_PER_EPOCH = 3, 8, 3
TILES_PER_SHUFFLE = 1024  # short epochs are shuffled together, since seeding a generator is slow
BLOCK_CELLS = 1 << 17  # stays in cache

type Folds = list[int | None]


class NetworkSpec(NamedTuple):
    """A perceptron and its loss, as itcore.surrogate.perceptron takes them."""

    sizes: tuple[int, ...]
    silu: bool
    sigmoid_output: bool
    loss_weights: np.ndarray
    decoder: np.ndarray | None


class FoldSplit(NamedTuple):
    """Assigns the fold keys below `max_key` to folds in rotation, and the others to -1."""

    n_folds: int
    max_key: int

    def assign_folds(self, keys: np.ndarray) -> np.ndarray:
        return assign_interleaved_folds(keys, self.n_folds, self.max_key)


class RunSample(NamedTuple):
    """Rows in shuffled order. A fold key is the group's code or, without groups, the position in the shard."""

    X: np.ndarray
    Y: np.ndarray
    weights: np.ndarray
    groups: np.ndarray
    fold_keys: np.ndarray
    indices: np.ndarray  # in the user's table

    def select_rows(self, rows: Any) -> RunSample:
        return RunSample(*(field[rows] for field in self))

    def convert_to_sample(self, points: np.ndarray, targets: np.ndarray) -> Sample:
        return Sample(points, targets, self.weights, self.groups)


class RunSummary(NamedTuple):
    """Of one shard. Failed rows have no output; they and the diverged rows are excluded from the other fields."""

    n_rows: int
    n_incomplete: int
    input_bounds: np.ndarray  # (2, n_inputs): minima and maxima
    output_minimum: np.ndarray  # infinite if an output has no value
    failed_indices: np.ndarray
    diverged_indices: np.ndarray


class PackedRows(NamedTuple):
    inputs: np.ndarray
    targets: np.ndarray
    n_rows: int


class StackedArrays:
    """A vertical concatenation without a copy. Row indices must be sorted."""

    def __init__(self, parts: list[np.ndarray]) -> None:
        self.parts, self.starts = parts, np.cumsum([0, *map(len, parts)])
        self.shape = int(self.starts[-1]), parts[0].shape[1]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        index_groups = np.split(rows, np.searchsorted(rows, self.starts[1:-1]))
        return np.concatenate(
            [part[indices - start] for part, indices, start in zip(self.parts, index_groups, self.starts)]
        )


class SurrogateShard(FirstOrderShard, Protocol):
    """The interface that training uses: one RunShard, or a group or cluster that sums the results of several.

    A `fold` argument is the fold excluded from training; None trains on all rows.
    """

    def exclude_diverged_rows(self, detector: DivergenceDetector | None) -> None:
        """Exclude the rows that `detector` flags, and include any that an earlier call excluded."""

    def summarize_rows(self) -> list[RunSummary]: ...

    def sample_rows(self, fraction: float, split: FoldSplit | None = None) -> list[tuple[np.ndarray, RunSample]]:
        """Return each shard's first `fraction` of the shuffled rows, of fold 0 if `split` is given, with positions."""

    def sample_excluded_inputs(self, fraction: float) -> list[np.ndarray]:
        """Return the inputs of a `fraction` of the failed and diverged rows."""

    def encode_rows(self, transform: DataTransform, network: NetworkSpec, split: FoldSplit, folds: Folds) -> None:
        """Compute the targets. If `network` has a decoder, they are the scaled outputs, including missing values."""

    def evaluate(self, weights: np.ndarray) -> Evaluation:
        """Return the loss and gradient over all rows."""

    def train_net(
        self, net_index: int, fold: int | None, weights: np.ndarray, rates: np.ndarray, decay: np.ndarray, start: int
    ) -> tuple[int, np.ndarray]:
        """Take one step per learning rate, from step number `start`. Return n_rows and n_rows * the new weights."""

    def compute_validation_errors(self, fold: int, weights: np.ndarray) -> tuple[int, float, np.ndarray]:
        """Return the row count of `fold`, its loss, and the squared error of each last-layer unit."""


class RunShard(Shard):
    """A SurrogateShard over arrays or memory maps. It stores the scaled inputs and the targets in float32.

    `annotations` has a row for each run: its index in the user's table, its weight, and its group's code or -1.
    """

    SETUP_METHODS = ("exclude_diverged_rows", "encode_rows")

    def __init__(
        self,
        X: np.ndarray | StackedArrays,
        Y: np.ndarray | StackedArrays,
        seed: int,
        n_threads: int = 0,
        annotations: np.ndarray | None = None,
    ) -> None:
        self.X, self.Y, self.seed, self.n_threads = X, Y, seed, n_threads
        self.annotations = create_annotations(Y.shape[0]) if annotations is None else annotations
        self.indices, self.weights = self.annotations[:, 0].astype(int), self.annotations[:, 1]
        self.has_groups = bool((self.annotations[:, 2] >= 0).any())
        self.groups = self.annotations[:, 2].astype(int) if self.has_groups else self.indices
        self.n_missing = np.zeros(Y.shape[0], int)
        for rows in self._iter_blocks(np.arange(Y.shape[0])):
            self.n_missing[rows] = np.isnan(Y[rows]).sum(axis=1)
        is_used, is_failed = self.weights > 0, self.n_missing == Y.shape[1]
        self.failed_rows, self.diverged_rows = np.flatnonzero(is_used & is_failed), np.empty(0, int)
        self.order = self.full_order = np.random.default_rng(seed).permutation(np.flatnonzero(is_used & ~is_failed))

    def _iter_blocks(self, sorted_rows: np.ndarray, extra_columns: int = 0) -> Iterator[np.ndarray]:
        n_columns = self.X.shape[1] + self.Y.shape[1] + extra_columns
        return (sorted_rows[block] for block in iter_product_blocks(len(sorted_rows), n_columns, BLOCK_CELLS))

    def _get_fold_keys(self) -> np.ndarray:
        return self.groups[self.order] if self.has_groups else np.arange(len(self.order))

    def exclude_diverged_rows(self, detector: DivergenceDetector | None) -> None:
        rows, self.diverged_rows = np.sort(self.full_order), np.empty(0, int)
        if detector is not None and len(rows):
            blocks = self._iter_blocks(rows, len(detector.points))
            results = [detector.score_runs(self.X[block], self.Y[block]) for block in blocks]
            scores, is_significant, is_extreme = map(np.concatenate, zip(*results))
            groups = self.groups[rows]
            is_flagged = is_significant & np.isin(groups, select_diverged_groups(scores, groups, detector.max_score))
            if is_flagged.any():
                neighbours = np.searchsorted(rows, self._find_nearest_rows(rows[is_flagged], rows, detector))
                # Several flagged runs that mostly adjoin each other are a regime of the simulator.
                is_regime = len(np.unique(groups[is_flagged])) > 2 and is_flagged[neighbours].mean() > 0.5
                is_isolated = is_flagged[neighbours] | (scores[is_flagged] > DIVERGED_GAP * scores[neighbours])
                diverged_groups = groups[is_flagged][(is_isolated & (not is_regime)) | is_extreme[is_flagged]]
                self.diverged_rows = rows[np.isin(groups, diverged_groups)]
        self.order = self.full_order[~np.isin(self.full_order, self.diverged_rows)]

    def _find_nearest_rows(self, queries: np.ndarray, rows: np.ndarray, detector: DivergenceDetector) -> np.ndarray:
        """Return, for each of `queries`, the nearest of `rows` in another group."""
        features, nearest = detector.scale_inputs(self.X[queries]), queries.copy()
        min_distances = np.full(len(queries), np.inf)
        for block in self._iter_blocks(rows, len(queries)):
            distances = compute_squared_distances(features, detector.scale_inputs(self.X[block]))
            distances[self.groups[queries][:, None] == self.groups[block]] = np.inf
            nearest = np.where(distances.min(axis=1) < min_distances, block[distances.argmin(axis=1)], nearest)
            min_distances = np.minimum(min_distances, distances.min(axis=1))
        return nearest

    def summarize_rows(self) -> list[RunSummary]:
        low, minimum = np.full(self.X.shape[1], np.inf), np.full(self.Y.shape[1], np.inf)
        high = -low
        for rows in self._iter_blocks(np.sort(self.order)):
            low, high = np.minimum(low, self.X[rows].min(axis=0)), np.maximum(high, self.X[rows].max(axis=0))
            minimum = np.fmin(minimum, np.fmin.reduce(self.Y[rows]))
        counts = len(self.order), int(np.count_nonzero(self.n_missing[self.order]))
        excluded = self.indices[self.failed_rows], self.indices[self.diverged_rows]
        return [RunSummary(*counts, np.array([low, high]), minimum, *excluded)]

    def sample_rows(self, fraction: float, split: FoldSplit | None = None) -> list[tuple[np.ndarray, RunSample]]:
        keys = self._get_fold_keys()
        positions = np.arange(len(keys)) if split is None else np.flatnonzero(split.assign_folds(keys) == 0)
        positions = positions[: int(np.ceil(fraction * len(positions)))]
        positions = positions[np.argsort(self.order[positions])]  # so that a memory map is read sequentially
        rows = self.order[positions]
        annotations = self.weights[rows], self.groups[rows], keys[positions], self.indices[rows]
        return [(positions, RunSample(self.X[rows], self.Y[rows], *annotations))]

    def sample_excluded_inputs(self, fraction: float) -> list[np.ndarray]:
        rows = np.random.default_rng(self.seed).permutation(np.r_[self.failed_rows, self.diverged_rows])
        return [self.X[np.sort(rows[: int(np.ceil(fraction * len(rows)))])]]

    def encode_rows(self, transform: DataTransform, network: NetworkSpec, split: FoldSplit, folds: Folds) -> None:
        self.network = network
        self.optimizer_states: dict[int, tuple[np.ndarray, int]] = {}  # per net: state, step count
        row_folds = split.assign_folds(self._get_fold_keys())
        masks = [row_folds != fold for fold in folds] + [row_folds == fold for fold in folds]
        has_weights = bool((self.weights[self.order] != 1).any())
        subsets = [_allocate_rows(int(mask.sum()), network, has_weights) for mask in masks]
        self.training, self.validation = dict(zip(folds, subsets)), dict(zip(folds, subsets[len(folds) :]))
        ranks = [np.cumsum(mask) - 1 for mask in masks]
        in_file_order = np.argsort(self.order)  # so that a memory map is read sequentially
        for block in iter_product_blocks(len(self.order), self.Y.shape[1], BLOCK_CELLS):
            positions = in_file_order[block]
            inputs = transform.scale_inputs(self.X[self.order[positions]])
            outputs = transform.scale_outputs(self.Y[self.order[positions]])
            if network.decoder is None:
                targets = transform.layer.encode(outputs)
            else:
                targets = (outputs - transform.layer.mean) * transform.layer.inverse_scale.min()
            if has_weights:
                targets = np.column_stack([targets, self.weights[self.order[positions]]])
            for subset, mask, rank in zip(subsets, masks, ranks):
                is_selected = mask[positions]
                tile, row = np.divmod(rank[positions[is_selected]], tiles.TILE_ROWS)
                subset.inputs[tile, :-1, row], subset.targets[tile, :, row] = inputs[is_selected], targets[is_selected]

    def evaluate(self, weights: np.ndarray) -> Evaluation:
        inputs, targets, n_rows = self.training[None]
        if not n_rows:
            return 0.0, 0.0, np.zeros(len(weights))
        loss, gradient = perceptron.compute_gradient(
            self.network, weights.astype(np.float32), inputs, targets, self.n_threads
        )
        return loss, loss, gradient

    def train_net(
        self, net_index: int, fold: int | None, weights: np.ndarray, rates: np.ndarray, decay: np.ndarray, start: int
    ) -> tuple[int, np.ndarray]:
        inputs, targets, n_rows = self.training[fold]
        if not n_rows:
            return 0, np.zeros(len(weights))
        batches = self._select_batches(len(inputs), net_index, start, len(rates))
        # A shard that replaces a lost one starts with a zero optimizer state.
        state, n_state_steps = self.optimizer_states.get(net_index, (None, 0))
        if state is None or start == 0:
            state, n_state_steps = np.zeros(minibatch.get_state_size(self.network.sizes), np.float32), 0
        weights, rows_per_batch = weights.astype(np.float32), n_rows * batches.shape[1] / len(inputs)
        n_threads = self.n_threads if len(self.training) == 1 else 1  # otherwise one thread per net
        problem = self.network, weights, inputs, targets
        minibatch.run_steps(*problem, batches, rates, decay, rows_per_batch, state, n_state_steps, n_threads)
        self.optimizer_states[net_index] = state, n_state_steps + len(rates)
        return n_rows, n_rows * weights.astype(float)

    def _select_batches(self, n_tiles: int, net_index: int, start: int, n_steps: int) -> np.ndarray:
        """Return tile indices, (n_steps, tiles per batch). Each epoch has its own permutation of the tiles."""
        batch_size = min(max(n_tiles // BATCHES_PER_EPOCH, MIN_BATCH_TILES), MAX_BATCH_TILES)
        if n_tiles <= batch_size:
            return np.tile(np.arange(n_tiles), (n_steps, 1))
        epochs = np.tile(np.arange(n_tiles), (-(-TILES_PER_SHUFFLE // n_tiles), 1))
        first_shuffle, offset = divmod(start * batch_size, epochs.size)
        shuffles = range(first_shuffle, (start + n_steps) * batch_size // epochs.size + 1)
        order = np.ravel([np.random.default_rng([self.seed, net_index, i]).permuted(epochs, axis=1) for i in shuffles])
        return order[offset : offset + n_steps * batch_size].reshape(n_steps, batch_size)

    def compute_validation_errors(self, fold: int, weights: np.ndarray) -> tuple[int, float, np.ndarray]:
        inputs, targets, n_rows = self.validation[fold]
        if not n_rows:
            return 0, 0.0, np.zeros(self.network.sizes[-1])
        return n_rows, *perceptron.compute_errors(self.network, weights.astype(np.float32), inputs, targets, 1)


def create_annotations(n_rows: int, first_row: int = 0) -> np.ndarray:
    """Return the annotations of consecutive rows with equal weights and no groups."""
    return np.column_stack([first_row + np.arange(n_rows), np.ones(n_rows), np.full(n_rows, -1)])


def create_shard(is_logarithmic: np.ndarray, seed: int, *arguments: Any) -> RunShard:
    """A cluster's factory. `arguments` are the tables of inputs, outputs and any annotations, first_row, n_threads."""
    inputs, outputs, *tables, first_row, n_threads = arguments
    check_runs(inputs, outputs, is_logarithmic, first_row)
    annotations = tables[0].values if tables else create_annotations(len(inputs.values), first_row)
    return RunShard(inputs.values, outputs.values, seed + first_row, n_threads, annotations)


def merge_shards(shards: list[RunShard]) -> list[RunShard]:
    """Merge a worker's shards: each shard takes every step of a round, so many small shards are slow."""
    X, Y = StackedArrays([shard.X for shard in shards]), StackedArrays([shard.Y for shard in shards])
    annotations = np.concatenate([shard.annotations for shard in shards])
    return [RunShard(X, Y, shards[0].seed, shards[0].n_threads, annotations)]


def draw_sample(rows: SurrogateShard, fraction: float, split: FoldSplit | None = None) -> RunSample:
    """Return the shards' samples as one, in shuffled order."""
    positions, samples = zip(*rows.sample_rows(fraction, split))
    merged = samples[0] if len(samples) == 1 else RunSample(*map(np.concatenate, zip(*samples)))
    return merged.select_rows(np.argsort(np.concatenate(positions), kind="stable"))


def summarize_shards(rows: SurrogateShard) -> tuple[list[int], RunSummary]:
    """Return each shard's row count, and the summary of all shards."""
    sizes, n_incomplete, bounds, minima, failed, diverged = zip(*rows.summarize_rows())
    input_bounds = np.array([np.min(bounds, axis=0)[0], np.max(bounds, axis=0)[1]])
    indices = np.sort(np.concatenate(failed)), np.sort(np.concatenate(diverged))
    return list(sizes), RunSummary(sum(sizes), sum(n_incomplete), input_bounds, np.min(minima, axis=0), *indices)


def _allocate_rows(n_rows: int, network: NetworkSpec, has_weights: bool) -> PackedRows:
    n_targets = len(network.loss_weights)
    inputs, targets = tiles.allocate(n_rows, network.sizes[0] + 1), tiles.allocate(n_rows, n_targets + has_weights)
    inputs[:, -1], targets[:, :n_targets], targets[:, n_targets:] = 1, np.nan, 1
    return PackedRows(inputs, targets, n_rows)
