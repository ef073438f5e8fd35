"""The models whose estimates are stacked: the row model, the autoregressions and the soft sensors."""

import dataclasses
from functools import cached_property
from typing import NamedTuple

import numpy as np

from itcore.imputation.impute import ImputationKernel
from itcore.linalg.missing_cells import MissingCells
from itcore.temporal.filter import Filter
from itcore.temporal.gaps import create_gap_state, describe_gaps
from itcore.temporal.misfit import compute_misfits
from itcore.temporal.spikes import create_spike_state, mask_spikes
from itnet.runtime.frozen import Frozen
from itnet.runtime.imputation.noise_model import NoiseModel
from itnet.runtime.reducer import Reducer
from itnet.runtime.scaling import Scaling
from itnet.runtime.table import iter_row_blocks
from itnet.runtime.temporal.autoregression import TemporalGroup
from itnet.runtime.temporal.segments import compute_positions
from itnet.runtime.temporal.series import Timing
from itnet.runtime.temporal.soft_sensor import SoftSensor

MAX_CELLS_PER_CALL = 1 << 18  # of the row model, whose output then stays in the cache
MISFIT_RADIUS = 2  # rows


class CellTable(NamedTuple):
    """The result of `itcore.temporal.gaps.describe_gaps`."""

    rows: np.ndarray
    sensors: np.ndarray
    fields: np.ndarray


class BaseModels(Frozen):
    """All take rows with angles encoded, scaled by `scaling`. A column in no group is constant or empty."""

    reducer: Reducer  # holds the row model
    scaling: Scaling
    spike_limits: np.ndarray  # (n_sensors,): see `itcore.temporal.spikes.mask_spikes`
    ranges: np.ndarray  # (2, n_sensors): the extremes of the training data, which bound an unstable autoregression
    groups: tuple[TemporalGroup, ...]
    soft_sensors: tuple[SoftSensor, ...]

    def validate(self) -> None:
        has_row_model = self.reducer.noise is not None and self.reducer.bounds is not None
        self.check_condition(has_row_model, "reducer must have noise and bounds")
        self.check_condition(self.n_sensors == len(self.row_model.scaling.scale), "scaling must match the row model")
        self.check_array("spike_limits", self.n_sensors)
        self.check_array("ranges", 2, self.n_sensors)
        steps = np.diff(np.sort(self.modelled_columns), prepend=-1, append=self.n_sensors)
        self.check_condition((steps > 0).all(), f"the groups' columns must be distinct indices below {self.n_sensors}")
        grouped_columns = [*group.columns for group in self.groups]
        for sensor in self.soft_sensors:
            self.check_condition(
                np.isin(sensor.sources, grouped_columns).all(), "soft sensors' sources must be in groups"
            )

    @property
    def row_model(self) -> NoiseModel:
        assert self.reducer.noise is not None
        return self.reducer.noise

    @property
    def n_sensors(self) -> int:
        return len(self.scaling.scale)

    @cached_property
    def modelled_columns(self) -> np.ndarray:
        groups = [*self.groups, *(sensor.residual for sensor in self.soft_sensors)]
        return np.array([*group.columns for group in groups], np.intp)

    @property
    def column_std(self) -> np.ndarray:
        """Each column's standard deviation in the training data, in its own units; 0 if it was constant or empty."""
        std = self.scaling.scale * np.isin(np.arange(self.n_sensors), self.modelled_columns)
        return self.reducer.angles.decode_std(std[None], self.scaling.centre[None])[0]

    def describe_missing(
        self,
        rows: np.ndarray,
        timing: Timing,
        n_threads: int,
        state: CausalState | None = None,
        row_results: np.ndarray | None = None,
    ) -> CellTable:
        """Evaluate the models on float64 `rows`, and overwrite their spikes with NaN.

        With a `state`, continue its series and use no later row. `row_results` replaces `estimate_from_rows`.
        """
        causal, missing, is_contiguous = state is not None, MissingCells(np.isnan(rows)), timing.is_contiguous
        spike_state = state.spike_state if state else create_spike_state(self.n_sensors)
        gap_state = state.gap_state if state else create_gap_state(self.n_sensors)
        if row_results is None:
            row_results = self.estimate_from_rows(rows, missing, n_threads)
        if mask_spikes(rows, is_contiguous, np.asarray(self.spike_limits, float), spike_state, causal):
            masked = MissingCells(np.isnan(rows))
            results = self.estimate_from_series(rows, masked, is_contiguous, n_threads, state)
            results = results.compress(missing.mask.take(masked.cells), axis=1)
        else:
            results = self.estimate_from_series(rows, missing, is_contiguous, n_threads, state)
        ranges = np.asarray(self.ranges, float)
        return CellTable(*describe_gaps(rows, missing, *timing, results, row_results, ranges, gap_state, causal))

    def estimate_from_series(
        self,
        rows: np.ndarray,
        missing: MissingCells,
        is_contiguous: np.ndarray,
        n_threads: int,
        state: CausalState | None = None,
    ) -> np.ndarray:
        """Return the estimates, variances and misfits of the autoregressions and soft sensors, (3, n_cells)."""

        def estimate_group(group: TemporalGroup, values: np.ndarray, cells: MissingCells) -> np.ndarray:
            results = np.empty((3, len(cells.cells)))
            if state:
                results[:2] = state.filters[group].push(values, is_contiguous)
            else:
                results[:2] = group.smooth_cells(values, cells, is_contiguous, n_threads)
            radius = 0 if state else MISFIT_RADIUS
            compute_misfits(group.compiled, values, cells, is_contiguous, results[0], radius, results[2])
            return results

        if self._has_single_group:
            return estimate_group(self.groups[0], rows, missing)  # saves a copy in the most common case
        results = np.zeros((3, len(missing.cells)))
        for group in self.groups:
            values = rows.take(group.columns, 1)
            cells = MissingCells(np.isnan(values))
            flat_indices = cells.cells // len(group.columns) * self.n_sensors + group.columns[cells.columns]
            results[:, np.searchsorted(missing.cells, flat_indices)] = estimate_group(group, values, cells)
        if self.soft_sensors:
            filled = fill_cells(rows, missing, results[0])
            sources, positions = (
                state.extend_history(filled, is_contiguous) if state else (filled, compute_positions(is_contiguous))
            )
            for sensor in self.soft_sensors:
                column, regression = sensor.residual.columns, sensor.compute_regression(sources, positions)
                cells = MissingCells(missing.mask[:, column])
                estimated = estimate_group(sensor.residual, rows.take(column, 1) - regression, cells)
                estimated[0] += regression.take(cells.cells)
                results[:, missing.columns == column] = estimated
        return results

    def estimate_from_rows(self, rows: np.ndarray, missing: MissingCells, n_threads: int) -> np.ndarray:
        """Return the row model's estimates and standard deviations, (2, n_cells)."""
        results = np.empty((2, len(missing.cells)))
        if not len(missing.cells):
            return results
        is_empty = missing.offsets[1:] - missing.offsets[:-1] == self.n_sensors
        blocks = list(iter_row_blocks(len(rows), rows.shape[1], MAX_CELLS_PER_CALL))
        buffers = np.empty((2, blocks[0].stop, self.n_sensors))
        for block in blocks:
            values, (estimates, std) = rows[block], buffers[:, : block.stop - block.start]
            # A row without readings is the slowest for the row model, and its result is known: the mean.
            if np.count_nonzero(is_empty[block]):
                values, std[is_empty[block]] = np.where(is_empty[block, None], 0, values), 1
            self._row_kernel.impute_rows(values, estimates, std, True, n_threads)
            cells = slice(missing.offsets[block.start], missing.offsets[block.stop])
            indices = missing.cells[cells] - block.start * self.n_sensors
            results[0, cells], results[1, cells] = estimates.take(indices), std.take(indices)
        return results

    @cached_property
    def _has_single_group(self) -> bool:
        return len(self.groups) == 1 and np.array_equal(self.groups[0].columns, np.arange(self.n_sensors))

    @cached_property
    def _row_kernel(self) -> ImputationKernel:
        own = self.row_model.scaling
        scaling = Scaling(np.nan_to_num(self.scaling.transform(own.centre)), own.scale / self.scaling.scale)
        return dataclasses.replace(self.row_model, scaling=scaling, replacement_rmse=scaling.scale).build_kernel()


def fill_cells(rows: np.ndarray, missing: MissingCells, estimates: np.ndarray) -> np.ndarray:
    """Return a copy of `rows` with the `estimates` in its `missing` cells."""
    filled = rows.copy()
    filled.put(missing.cells, estimates)
    return filled


class CausalState:
    """What the base models keep of the earlier rows of one stream."""

    def __init__(self, models: BaseModels) -> None:
        self.spike_state, self.gap_state = create_spike_state(models.n_sensors), create_gap_state(models.n_sensors)
        groups = [*models.groups, *(sensor.residual for sensor in models.soft_sensors)]
        self.filters = {group: Filter(group.compiled) for group in groups}
        max_lag = max([0, *(*sensor.lags for sensor in models.soft_sensors)])
        self._history, self._next_position = np.zeros((max_lag, models.n_sensors)), 0

    def get_arrays(self) -> dict[str, np.ndarray]:
        """Return the state as named arrays."""
        arrays = self._get_buffers() | {"next_position": np.array([self._next_position], np.int64)}
        for index, kernel in enumerate(self.filters.values()):
            arrays |= {f"filter{index}.{name}": array for name, array in kernel.get_state().items()}
        return arrays

    def set_arrays(self, arrays: dict[str, np.ndarray]) -> None:
        """Continue from the result of `get_arrays`. Raise ValueError unless it fits these models."""
        expected = self.get_arrays()
        if arrays.keys() != expected.keys():
            raise ValueError(f"the arrays {sorted(arrays.keys() ^ expected.keys())} are missing or unknown")
        for name, array in expected.items():
            has_shape = name.startswith("filter") or arrays[name].shape == array.shape  # a filter checks its own
            if not has_shape or arrays[name].dtype.kind != array.dtype.kind:
                raise ValueError(
                    f"{name} is {arrays[name].dtype} {arrays[name].shape}; expected {array.dtype} {array.shape}"
                )
        for index, kernel in enumerate(self.filters.values()):
            kernel.set_state(**{name: arrays[f"filter{index}.{name}"] for name in kernel.get_state()})
        for name, buffer in self._get_buffers().items():
            buffer[:] = arrays[name]
        self._next_position = int(arrays["next_position"][0])

    def _get_buffers(self) -> dict[str, np.ndarray]:
        return {"spikes": self.spike_state, "gaps": self.gap_state, "history": self._history}

    def extend_history(self, filled_rows: np.ndarray, is_contiguous: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `filled_rows` preceded by the earlier rows that soft sensors read, and the new rows' positions."""
        extended = np.vstack([self._history, filled_rows])
        positions = compute_positions(is_contiguous, self._next_position)
        self._history, self._next_position = extended[len(filled_rows) :].copy(), positions[-1] + 1
        return extended, positions
