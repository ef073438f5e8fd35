"""The shard of an input-training network: a block of the caller's rows, with their latent variables."""

import copy
import dataclasses
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from itcore import tiles
from itcore.network.regression import compute_normal_equations
from itcore.network.training_kernel import TrainingKernel
from itcore.preprocessing.sampling import compute_column_statistics, sample_farthest_points
from itnet.runtime.network.net import Net
from itnet.runtime.scaling import Scaling
from itnet.runtime.table import BLOCK_CELLS, Table, iter_row_blocks
from itnet.runtime.threads import TASK_CELLS, map_in_threads
from itnet.training.network.subspace import Subspace
from itnet.training.preprocessing import outliers
from itnet.training.preprocessing.splits import sample_strata
from itnet.training.shards import Evaluation, FirstOrderShard, Plan, Shard
from itnet.training.solvers import Lbfgs, Rprop

MAX_LATENT_EVALUATIONS = 3
MAX_POOR_FITS = 200
MAX_BLOCK_TILES = 1024

type ExtendedEvaluation = tuple[float, float, np.ndarray, np.ndarray]


@dataclass
class Sample:
    """Unscaled rows in table order, with their weights and indices."""

    values: np.ndarray
    weights: np.ndarray
    row_indices: np.ndarray

    @classmethod
    def concatenate(cls, parts: list[Sample]) -> Sample:
        parts = [part for part in parts if len(part.row_indices)] or parts
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts))))

    def __getitem__(self, index: slice | np.ndarray) -> Sample:
        return Sample(self.values[index], self.weights[index], self.row_indices[index])


class NetworkRows(FirstOrderShard, Protocol):
    """A `NetworkShard`, or a group or cluster of them, which sums their results. `NetworkShard` has the docstrings."""

    def compute_statistics(self, shift: np.ndarray, /) -> list[np.ndarray]: ...
    def draw_sample(self, fraction: float, seed: int, raw: bool = False, /) -> list[Sample]: ...
    def mask_out_of_range(self, bounds: outliers.OutlierThresholds, /) -> int: ...
    def check_magnitude(self, names: tuple[str, ...] | None, /) -> None: ...
    def set_scaling(self, scaling: Scaling, /) -> None: ...
    def set_residual_thresholds(self, thresholds: np.ndarray | None, /) -> None: ...
    def set_suspects(self, rows: np.ndarray, columns: np.ndarray, /) -> None: ...
    def set_prior(self, prior: float, /) -> None: ...
    def set_latent(self, net: Net, latent: np.ndarray, row_indices: np.ndarray, /) -> None: ...
    def project_and_mask(self, net: Net, error_threshold: float = ..., /) -> tuple[float, list[Sample], float]: ...
    def project_rows(self, net: Net, /) -> float: ...
    def prepare_lbfgs(self, latent_scale: float, /) -> None: ...
    def try_step(self, weights: np.ndarray, plan: Plan, /) -> ExtendedEvaluation: ...
    def optimize_latent(self, weights: np.ndarray, max_step_norm: float, /) -> ExtendedEvaluation: ...
    def accept_latent(self) -> None: ...
    def apply_schur_complement(self, weights: np.ndarray, direction: np.ndarray, /) -> np.ndarray: ...
    def sample_latent(self, fraction: float, seed: int, /) -> list[np.ndarray]: ...
    def compute_gram(self) -> np.ndarray: ...
    def accumulate_normal_equations(self, net: Net, /) -> tuple[float, np.ndarray, np.ndarray]: ...
    def compute_latent_moments(self, n_extreme: int, /) -> tuple[np.ndarray, list[np.ndarray]]: ...
    def get_outlier_cells(self) -> list[np.ndarray]: ...
    def export_latent(self, transform: np.ndarray, /) -> list[np.ndarray]: ...


class NetworkShard(Shard):
    """`first_row` is the block's offset in the table. A shard that is not `resident` packs its rows for each pass."""

    SETUP_METHODS = (
        "compute_statistics",
        "mask_out_of_range",
        "set_scaling",
        "set_residual_thresholds",
        "set_suspects",
        "project_and_mask",
        "set_prior",
    )
    # The methods whose first argument is a network, or new weights for it.
    NET_METHODS = "set_latent", "project_and_mask", "project_rows", "accumulate_normal_equations"
    WEIGHT_METHODS = "apply_gradient_step", "apply_rprop_step", "try_step", "optimize_latent", "apply_schur_complement"

    def __init__(
        self,
        values: np.ndarray,
        weights: np.ndarray | None = None,
        first_row: int = 0,
        resident: bool = True,
        n_threads: int = 0,
    ) -> None:
        self.values, self.weights, self.first_row = values, weights, first_row
        self.resident, self.n_threads = resident, n_threads
        self.out_of_range = self.suspects = self.masked_cells = np.empty(0, np.intp)  # sorted flat indices
        self.prior = 0.0
        self.thresholds: np.ndarray | None = None
        self.anchors: np.ndarray | None = None  # latent variables of the first rows, which training does not move
        self._kernel: TrainingKernel | None = None
        self._solver_state: Any = None  # tiles, whose columns depend on the solver

    def restore(self, calls: dict[str, tuple[Any, ...]]) -> None:
        """Recover the latent variables by projecting the rows onto the latest network."""
        super().restore(calls)
        net = None
        for method, arguments in calls.items():
            if method in self.NET_METHODS:
                net = arguments[0]
            elif net and method in self.WEIGHT_METHODS:
                net = dataclasses.replace(net, weights=arguments[0])
        if net:
            self.project_rows(net)
            self._solver_state = self.latent.copy() if "optimize_latent" in calls else None
        if "prepare_lbfgs" in calls:
            self.prepare_lbfgs(*calls["prepare_lbfgs"])

    # Preprocessing.

    def compute_statistics(self, shift: np.ndarray) -> list[np.ndarray]:
        """Return the `compute_column_statistics` of the unmasked cells."""

        def summarize_block(block: slice) -> np.ndarray:
            values = self.values[block]
            if len(self.masked_cells):
                values = outliers.mask_cells(np.array(values), np.arange(block.start, block.stop), self.masked_cells)
            return compute_column_statistics(values, shift, None if self.weights is None else self.weights[block])

        blocks = list(iter_row_blocks(len(self.values), len(shift), TASK_CELLS))
        stacked = np.array(map_in_threads(summarize_block, blocks, self.n_threads))
        n_present = stacked[:, 0].sum() + len(self.masked_cells)
        self.may_have_missing = self.weights is not None or n_present < self.values.size
        self.minimum, self.maximum = stacked[:, 3].min(axis=0), stacked[:, 4].max(axis=0)
        return [np.vstack([stacked[:, :3].sum(axis=0), self.minimum, self.maximum])]

    def draw_sample(self, fraction: float, seed: int, raw: bool = False) -> list[Sample]:
        """Masked cells are NaN, unless `raw`."""
        return [self._gather_rows(self._sample_indices(fraction, seed), raw)]

    def mask_out_of_range(self, bounds: outliers.OutlierThresholds) -> int:
        """Mask the outliers beyond `bounds`, and return their count. Call `compute_statistics` first."""
        if ((self.minimum < bounds.low) | (self.maximum > bounds.high)).any():
            self.out_of_range = self.masked_cells = outliers.find_extreme_cells(self.values, bounds, self.n_threads)
        return len(self.out_of_range)

    def check_magnitude(self, names: tuple[str, ...] | None) -> None:
        table = Table(self.values)
        table.names = names
        table.check_magnitude(first_row=self.first_row)

    def set_scaling(self, scaling: Scaling) -> None:
        self.scaling = scaling

    def set_residual_thresholds(self, thresholds: np.ndarray | None) -> None:
        """Set each column's residual above which `project_and_mask` suspects an outlier."""
        self.thresholds = thresholds

    def set_suspects(self, rows: np.ndarray, columns: np.ndarray) -> None:
        """Set the cells, by their indices in the whole table, that `project_and_mask` initially masks."""
        in_block = (rows >= self.first_row) & (rows < self.first_row + len(self.values))
        self.suspects = (rows[in_block] - self.first_row) * self.values.shape[1] + columns[in_block]

    def set_prior(self, prior: float) -> None:
        self.prior = prior
        if self._kernel:
            self._kernel.prior = prior

    # Initialization. Each of these methods discards the solver's state.

    def set_latent(self, net: Net, latent: np.ndarray, row_indices: np.ndarray) -> None:
        """Set the latent variables of the rows `row_indices`. Only for tables no larger than the subsample."""
        block_latent = np.zeros((len(self.values), net.n_inputs), np.float32)
        in_block = (row_indices >= self.first_row) & (row_indices < self.first_row + len(block_latent))
        block_latent[row_indices[in_block] - self.first_row] = latent[in_block]
        self._pack_latent(net, block_latent)

    def project_and_mask(self, net: Net, error_threshold: float = np.inf) -> tuple[float, list[Sample], float]:
        """Project the rows, and mask the outliers that `net` identifies.

        Returns the total squared error, the worst of the rows above `error_threshold`, and all such rows' error.
        """
        unweighted, errors = self._project(net, np.union1d(self.out_of_range, self.suspects), self.thresholds)
        poor_fits = np.flatnonzero((unweighted > error_threshold) & (errors > 0))
        worst = np.sort(poor_fits[np.argsort(errors[poor_fits])[-MAX_POOR_FITS:]])
        return errors.sum(dtype=float), [self._gather_rows(worst)], errors[poor_fits].sum(dtype=float)

    def project_rows(self, net: Net) -> float:
        """Project the rows with the mask unchanged, and return the squared error."""
        return self._project(net, self.masked_cells, None)[1].sum(dtype=float)

    def _project(self, net: Net, suspects: np.ndarray, thresholds: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's squared error, unweighted and weighted."""
        self._kernel = self._solver_state = None  # free the memory first
        result = outliers.project_robustly(self.values, suspects, net, self.scaling, thresholds, self.n_threads)
        latent, errors, self.masked_cells = result
        self._pack_latent(net, latent)
        return errors, errors if self.weights is None else errors * self.weights

    def _pack_latent(self, net: Net, latent: np.ndarray) -> None:
        if self.anchors is not None:
            latent[: len(self.anchors)] = self.anchors
        self.shape, self.latent = net.shape, tiles.pack(latent, padding=0, threads=self.n_threads)
        self.latent[np.isnan(self.latent)] = 0
        self._accepted_weights = self._trial_weights = net.weights
        self._kernel = self._solver_state = None

    def _get_kernel(self) -> TrainingKernel:
        if self._kernel:
            return self._kernel
        inverse_scale = 1 / self.scaling.scale
        targets = tiles.pack(self.values, self.scaling.centre, inverse_scale, threads=self.n_threads, quantize=True)
        rows, columns = np.divmod(self.masked_cells, self.values.shape[1])
        targets[rows // tiles.TILE_ROWS, columns, rows % tiles.TILE_ROWS] = np.nan
        weights = None
        if self.weights is not None:
            weights = tiles.pack(self.weights[:, None], padding=0)
            np.copyto(targets, np.nan, where=weights == 0)
        kernel = TrainingKernel(self.shape, len(self.values), targets, self.latent, weights, self.prior, self.n_threads)
        kernel.n_anchored = 0 if self.anchors is None else len(self.anchors)
        self._kernel = kernel if self.resident else None
        return kernel

    def compress_outputs(self, subspace: Subspace) -> tuple[NetworkShard, Net]:
        """Return a shard that trains this one's latent variables in `subspace`, and the network to train on it."""
        shard, net = copy.copy(self), subspace.compress_net()
        shard._kernel = self._get_kernel().compress_outputs(net.shape, subspace.net.weights, subspace.basis)
        shard.shape, shard._accepted_weights, shard._solver_state = net.shape, net.weights, None
        return shard, net

    @property
    def anchored_fraction(self) -> float:
        return 0.0 if self.anchors is None else len(self.anchors) / len(self.values)

    @property
    def error_offset(self) -> float:
        """The squared distance of the rows from the subspace that this shard trains in."""
        return self._get_kernel().error_offset

    # First-order solvers.

    def evaluate(self, weights: np.ndarray) -> Evaluation:
        return self.apply_gradient_step(weights, 0)

    def apply_gradient_step(self, weights: np.ndarray, rate: float) -> Evaluation:
        return self._get_kernel().apply_gradient_step(weights, rate / self.values.shape[1])

    def apply_rprop_step(self, weights: np.ndarray) -> Evaluation:
        if self._solver_state is None:
            self._solver_state = tiles.allocate(len(self.values), 2 * self.shape.n_inputs)
            self._solver_state[:, : self.shape.n_inputs] = Rprop.INITIAL_STEP_SIZE
        return self._get_kernel().apply_rprop_step(weights, self._solver_state)

    def prepare_lbfgs(self, latent_scale: float) -> None:
        """L-BFGS divides the latent variables by `latent_scale`, to match their curvature to that of the weights."""
        self._latent_scale = latent_scale
        self._solver_state = tiles.allocate(len(self.values), (2 * Lbfgs.MEMORY + 2) * self.shape.n_inputs)
        self._solver_state[:, : self.shape.n_inputs] = self.latent

    def try_step(self, weights: np.ndarray, plan: Plan) -> ExtendedEvaluation:
        return self._get_kernel().try_step(weights, plan, self._solver_state, self._latent_scale)

    # Levenberg-Marquardt.

    def optimize_latent(self, weights: np.ndarray, max_step_norm: float) -> ExtendedEvaluation:
        """Evaluate the reduced system at the optimal latent variables, which `accept_latent` then makes current."""
        if self._solver_state is None:
            self._solver_state = tiles.allocate(len(self.values), self.shape.n_inputs)
        self._trial_weights = weights
        return self._get_kernel().optimize_latent(
            weights, self._solver_state, MAX_LATENT_EVALUATIONS, max_step_norm, self._accepted_weights
        )

    def accept_latent(self) -> None:
        self.latent[:], self._accepted_weights = self._solver_state, self._trial_weights

    def apply_schur_complement(self, weights: np.ndarray, direction: np.ndarray) -> np.ndarray:
        return self._get_kernel().apply_schur_complement(weights, direction)

    def sample_latent(self, fraction: float, seed: int) -> list[np.ndarray]:
        if getattr(self, "_sample_key", None) != (fraction, seed):
            self._sample_key = fraction, seed
            self._sample_tiles, self._sample_lanes = np.divmod(self._sample_indices(fraction, seed), tiles.TILE_ROWS)
        return [self.latent[self._sample_tiles, :, self._sample_lanes]]

    # The linear model.

    def compute_gram(self) -> np.ndarray:
        """Return the weighted sum of the scaled rows' outer products, with missing values as zeros."""
        total = np.zeros((self.values.shape[1],) * 2)
        for block in iter_row_blocks(len(self.values), len(total), cells=max(1 << 17, total.size)):
            rows = self.scaling.transform(self.values[block])
            rows[np.isnan(rows)] = 0
            if self.weights is not None:
                rows *= np.sqrt(self.weights[block, None])
            total += rows.T @ rows
        return total

    def accumulate_normal_equations(self, net: Net) -> tuple[float, np.ndarray, np.ndarray]:
        """Project the rows. Return the squared error, and the normal equations of each column's weights."""
        error = self.project_rows(net)
        centre, inverse_scale, latent = self.scaling.centre, 1 / self.scaling.scale, self.unpack_latent()
        weights = np.concatenate(
            map_in_threads(self._compute_latent_weights, self._list_latent_blocks(), self.n_threads)
        )
        return error, *compute_normal_equations(self.values, centre, inverse_scale, latent, weights, self.n_threads)

    # Export.

    def compute_latent_moments(self, n_extreme: int) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the weighted sum of [x, 1] [x, 1]', and a farthest-point sample of `n_extreme` latent vectors."""
        self._kernel = self._solver_state = None  # training is over
        blocks = self._list_latent_blocks()
        n_per_block = max(n_extreme // 4, -(-n_extreme // len(blocks)))  # a block's rare states come first

        def summarize_block(block: slice) -> tuple[np.ndarray, np.ndarray]:
            latent, weights = self.unpack_latent(block), self._compute_latent_weights(block)
            # The Gram matrix of a column without missing values is that of all rows.
            column = np.broadcast_to(0.0, (len(latent), 1))
            moments = compute_normal_equations(column, np.zeros(1), np.ones(1), latent, weights, 1)[0][0]
            latent = latent if weights.all() else latent[weights > 0]
            return moments, latent[sample_farthest_points(latent, n_per_block)]

        moments, extremes = zip(*map_in_threads(summarize_block, blocks, self.n_threads))
        extreme = np.concatenate(extremes)
        return np.sum(moments, axis=0), [extreme[sample_farthest_points(extreme, n_extreme)]]

    def unpack_latent(self, block: slice = slice(0, None)) -> np.ndarray:
        return tiles.unpack(self._get_latent_tiles(block), len(self.values[block]))

    def _get_latent_tiles(self, block: slice) -> np.ndarray:
        """`block` starts at a tile."""
        start, stop, _ = block.indices(len(self.values))
        return self.latent[start // tiles.TILE_ROWS : -(-stop // tiles.TILE_ROWS)]

    def get_outlier_cells(self) -> list[np.ndarray]:
        rows, columns = np.divmod(self.masked_cells, self.values.shape[1])
        return [np.column_stack([self.first_row + rows, columns])]

    def export_latent(self, transform: np.ndarray) -> list[np.ndarray]:
        """Release the latent variables, under an affine `transform`. Not for a cluster: it grows with the rows."""
        exported = np.empty((len(self.values), self.shape.n_inputs), np.float32)
        matrix, offset = np.hsplit(transform.astype(np.float32), [-1])

        def export_block(block: slice) -> None:
            exported[block] = tiles.unpack(matrix @ self._get_latent_tiles(block) + offset, block.stop - block.start)
            exported[block][~self._find_determined_rows(block)] = np.nan

        map_in_threads(export_block, self._list_latent_blocks(), self.n_threads)
        del self.latent
        return [exported]

    def _list_latent_blocks(self) -> list[slice]:
        n_tiles = min(MAX_BLOCK_TILES, max(1, BLOCK_CELLS // (tiles.TILE_ROWS * self.values.shape[1])))
        return list(iter_row_blocks(len(self.values), 1, n_tiles * tiles.TILE_ROWS))

    def _find_determined_rows(self, block: slice) -> np.ndarray:
        """Return a mask of the rows with at least n_inputs observed values."""
        values = self.values[block]
        if not self.may_have_missing:
            return np.ones(len(values), bool)
        return np.count_nonzero(values == values, axis=1) >= self.shape.n_inputs

    def _compute_latent_weights(self, block: slice) -> np.ndarray:
        """Return the row weights, with zero where the latent variables are underdetermined."""
        return self._find_determined_rows(block) * (1.0 if self.weights is None else self.weights[block])

    def _sample_indices(self, fraction: float, seed: int) -> np.ndarray:
        indices = sample_strata(self.first_row, len(self.values), fraction, seed)
        return indices if self.weights is None else indices[self.weights[indices] > 0]

    def _gather_rows(self, indices: np.ndarray, raw: bool = False) -> Sample:
        values = outliers.mask_cells(np.asarray(self.values[indices]), indices, self.masked_cells[: 0 if raw else None])
        weights = np.ones(len(indices)) if self.weights is None else self.weights[indices]
        return Sample(values, weights, self.first_row + indices)


def create_sample_shard(values: np.ndarray, weights: np.ndarray, scaling: Scaling, n_threads: int) -> NetworkShard:
    """Return a scaled shard of sampled rows. Unit weights are dropped, since unweighted passes are faster."""
    shard = NetworkShard(values, None if (weights == 1).all() else weights, n_threads=n_threads)
    shard.set_scaling(scaling)
    return shard
