"""The gate's training data: readings hidden in the patterns in which data go missing, with their base estimates.

Each cell is estimated by models that were fitted without its fold. On their own training rows, they would seem to
predict a slowly drifting sensor from any other, and the gate would trust them in long gaps.
"""

from typing import NamedTuple

import numpy as np

from itcore.linalg.missing_cells import MissingCells
from itcore.temporal.gating import compute_gate_inputs
from itnet.runtime.temporal.base_models import BaseModels, CausalState
from itnet.runtime.temporal.series import Timing
from itnet.runtime.threads import map_in_threads
from itnet.training.temporal.windows import select_windows

MIN_WINDOW_ROWS, MAX_WINDOW_ROWS = 128, 1024
# A pattern's rows are multiplied by a budget: fewer if they are wide, and more if they have few readings.
FULL_BUDGET_SENSORS, MIN_BUDGET, MAX_BUDGET = 32, 0.25, 4.0
CAUSAL_BUDGET_FRACTION = 0.4
MAX_REPEATS = 2  # of each row of a short series
MIN_CONTEXT_ROWS, MAX_CONTEXT_ROWS = 8, 200  # on both sides of a window: the longest lag, within these limits
END_ROWS = 4  # of a gap: the row model is nearly as accurate there as on the readings that it was fitted on
# Simulated faults teach the gate to distrust a model that a faulty or drifted sensor misleads.
FAULT_PROBABILITY, MIN_FAULT_SIZE, MAX_FAULT_SIZE = 0.15, 0.5, 30.0
MIN_FAULT_ROWS, MIN_SENSORS_FOR_TWO_FAULTS, RELATIVE_NOISE_SIZE = 64, 20, 0.25


class Pattern(NamedTuple):
    """Runs of log-uniform length are hidden in `n_rows` rows, which are cut into series of `series_rows` on average."""

    n_rows: int
    fraction: float
    min_length: int
    max_length: int
    hides_whole_rows: bool = False
    series_rows: float = np.inf


PATTERNS = (
    Pattern(2048, 0.1, 1, 1),
    Pattern(4096, 0.12, 2, 64),
    Pattern(12288, 0.15, 32, 512),
    Pattern(8192, 0.12, 1, 16, hides_whole_rows=True),
    Pattern(4096, 0.12, 4, 96, hides_whole_rows=True),
    Pattern(1024, 0.5, 1, 48, series_rows=24),
    Pattern(2048, 0.15, 256, 1024, series_rows=256),
)
# Only for soft sensors, of which the other patterns hide too few readings: half of their readings, and all of them.
SOFT_SENSOR_FRACTIONS, SOFT_SENSOR_ROWS = (0.5, 1.0), 32768


class HiddenCells(NamedTuple):
    """In row order. `estimates` is (n_cells, N_ESTIMATES) and `features` is (n_cells, N_FEATURES)."""

    sensors: np.ndarray
    estimates: np.ndarray
    features: np.ndarray
    targets: np.ndarray


class _Window(NamedTuple):
    """Consecutive rows of one fold, and their context. Only `is_scored` cells train the gate."""

    pattern_index: int
    fold: int
    indices: np.ndarray
    is_linked: np.ndarray
    targets: np.ndarray
    is_scored: np.ndarray


def evaluate_patterns(
    models: BaseModels,
    fold_models: list[BaseModels],
    rows: np.ndarray,
    timing: Timing,
    folds: np.ndarray,
    rng: np.random.Generator,
    n_threads: int,
) -> list[list[HiddenCells]]:
    """Hide readings of the scaled `rows` in each pattern. Return the base models' results: smoothed, and causal."""
    sampler = _WindowSampler(models, rows, folds, rng)
    windows = sampler.draw_windows(1), sampler.draw_windows(CAUSAL_BUDGET_FRACTION)
    tasks = [(causal, fold) for causal in (False, True) for fold in range(len(fold_models))]
    n_kernel_threads = max(n_threads // len(tasks), 1)

    def evaluate_fold(task: tuple[bool, int]) -> list[np.ndarray]:
        causal, fold = task
        own = [window for window in windows[causal] if window.fold == fold]
        return _evaluate_windows(models, fold_models[fold], own, timing, causal, n_kernel_threads) if own else []

    results, modes = map_in_threads(evaluate_fold, tasks, n_threads), []
    for parts in results[: len(fold_models)], results[len(fold_models) :]:
        pattern_indices, *fields = map(np.concatenate, zip(*filter(None, parts)))
        selections = (np.flatnonzero(pattern_indices == index) for index in np.unique(pattern_indices))
        modes.append([HiddenCells(*(field.take(cells, 0) for field in fields)) for cells in selections])
    return modes


def _evaluate_windows(
    models: BaseModels, fold_model: BaseModels, windows: list[_Window], timing: Timing, causal: bool, n_threads: int
) -> list[np.ndarray]:
    """Return each scored cell's pattern index, and the fields of `HiddenCells`."""
    indices, is_linked, targets, is_scored = map(np.concatenate, list(zip(*windows))[2:])
    timing, state = timing.select_rows(indices), CausalState(fold_model) if causal else None
    timing = timing._replace(is_contiguous=timing.is_contiguous & is_linked)
    masked = np.where(is_scored, np.nan, targets)
    row_results = None if causal else _estimate_as_in_training_data(models, fold_model, masked, n_threads)
    cells = fold_model.describe_missing(masked, timing, n_threads, state, row_results)
    estimates, features = compute_gate_inputs(cells.fields, len(cells.rows))
    scored = np.flatnonzero(is_scored[cells.rows, cells.sensors])
    rows, sensors = cells.rows[scored], cells.sensors[scored]
    pattern_indices = np.repeat([window.pattern_index for window in windows], [len(w.indices) for w in windows])
    return [pattern_indices[rows], sensors, estimates[scored], features[scored], np.float32(targets[rows, sensors])]


def _estimate_as_in_training_data(
    models: BaseModels, fold_model: BaseModels, rows: np.ndarray, n_threads: int
) -> np.ndarray:
    """Return what `estimate_from_rows` would give if the hidden cells had been gaps of the training data.

    The row model has then seen the other sensors, and the readings at both ends. So it is as confident as in sample,
    and as accurate near the ends, but no more accurate than out of sample in between.
    """
    missing = MissingCells(np.isnan(rows))
    results = models.estimate_from_rows(rows, missing, n_threads)
    counts = np.pad(missing.mask, ((END_ROWS + 1, END_ROWS), (0, 0)), "edge").cumsum(axis=0, dtype=np.int32)
    nearby_missing = (counts[2 * END_ROWS + 1 :] - counts[: len(rows)]).take(missing.cells)
    depths = (nearby_missing / END_ROWS - 1).clip(0, 1)
    results[0] += depths * (fold_model.estimate_from_rows(rows, missing, n_threads)[0] - results[0])
    return results


class _WindowSampler:
    def __init__(self, models: BaseModels, rows: np.ndarray, folds: np.ndarray, rng: np.random.Generator) -> None:
        self.rows, self.folds, self.rng = rows, folds, rng
        self.is_known = ~np.isnan(rows) & np.isin(np.arange(models.n_sensors), models.modelled_columns)
        readings_per_row = max(np.count_nonzero(~np.isnan(rows)) / len(rows), 1e-3)
        self.budget = np.clip(min(rows.shape[1], FULL_BUDGET_SENSORS) / readings_per_row, MIN_BUDGET, MAX_BUDGET)
        self.sources = sources = models.reducer.angles.get_source_columns(models.reducer.columns.count)
        self.is_soft = np.isin(sources, [sources[sensor.residual.columns[0]] for sensor in models.soft_sensors])
        max_lag = max([MIN_CONTEXT_ROWS, *(group.models[-1].max_lag for group in models.groups)])
        self.n_context_rows = min(max_lag, MAX_CONTEXT_ROWS)

    def draw_windows(self, budget_fraction: float) -> list[_Window]:
        windows, n_available, rng = [], len(self.rows), self.rng
        for index, pattern in enumerate(PATTERNS):
            budget = self.budget * budget_fraction * (min(self.budget, 1) if pattern.hides_whole_rows else 1)
            n_rows = min(int(pattern.n_rows * budget), MAX_REPEATS * n_available)
            window_rows = min(max(n_rows // 8, 2 * pattern.max_length, MIN_WINDOW_ROWS), MAX_WINDOW_ROWS, n_rows)
            indices = select_windows(n_available, n_rows, window_rows, rng.random())
            is_hidden = _draw_mask(pattern, len(indices), self.sources, rng)
            windows += self._split_windows(index, indices, is_hidden, pattern)
        for index, fraction in enumerate(SOFT_SENSOR_FRACTIONS if self.is_soft.any() else (), len(PATTERNS)):
            indices = select_windows(n_available, min(n_available, SOFT_SENSOR_ROWS), MAX_WINDOW_ROWS)
            is_hidden = (rng.random((len(indices), 1)) < fraction) & self.is_soft
            windows += self._split_windows(index, indices, is_hidden, None)
        return windows

    def _split_windows(
        self, pattern_index: int, indices: np.ndarray, is_hidden: np.ndarray, pattern: Pattern | None
    ) -> list[_Window]:
        """Cut `indices` where they jump or enter another fold, and add context and faults."""
        cuts = np.flatnonzero((np.diff(indices) != 1) | (np.diff(self.folds[indices]) != 0)) + 1
        has_context = pattern is not None and pattern.series_rows == np.inf
        n_context_rows, windows = self.n_context_rows * has_context, []
        for own, mask in zip(np.split(indices, cuts), np.split(is_hidden, cuts)):
            extended = np.arange(max(own[0] - n_context_rows, 0), min(own[-1] + 1 + n_context_rows, len(self.rows)))
            targets, is_linked = self.rows[extended], extended > extended[0]
            is_scored = np.zeros(targets.shape, bool)
            is_scored[own[0] - extended[0] :][: len(own)] = mask & self.is_known[own]
            if pattern:
                is_linked &= self.rng.random(len(extended)) >= 1 / pattern.series_rows
                _add_faults(targets, is_scored, max(2 * pattern.max_length, MIN_FAULT_ROWS), self.rng)
            windows.append(_Window(pattern_index, self.folds[own[0]], extended, is_linked, targets, is_scored))
        return windows


def _draw_mask(pattern: Pattern, n_rows: int, sources: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return which cells to hide. Columns with the same entry in `sources` are hidden together."""
    n_columns = 1 if pattern.hides_whole_rows else sources.max() + 1
    size = n_rows * n_columns
    log_min, log_max = np.log([pattern.min_length, pattern.max_length + 1])
    mean_length = (pattern.max_length + 1 - pattern.min_length) / (log_max - log_min) - 0.5
    n_runs = int(np.ceil(pattern.fraction * size / mean_length))
    starts = rng.integers(size, size=n_runs)
    stops = np.minimum(starts + np.exp(rng.uniform(log_min, log_max, n_runs)).astype(np.intp), size)
    depths = np.cumsum(np.bincount(starts, minlength=size + 1) - np.bincount(stops, minlength=size + 1))
    mask = (depths[:size] > 0).reshape(n_columns, n_rows).T
    return mask.take(sources % n_columns, axis=1)


def _add_faults(rows: np.ndarray, is_scored: np.ndarray, fault_rows: int, rng: np.random.Generator) -> None:
    """In some stretches of `fault_rows` rows, add a bias, a drift or noise to one sensor, or two if there are many.

    No estimate can predict that noise, or a fault's start or end inside a gap, so those cells are not hidden.
    """
    starts = np.arange(-rng.integers(fault_rows), len(rows), fault_rows)
    for start in starts[rng.random(len(starts)) < FAULT_PROBABILITY]:
        first, stop = max(start, 0), min(start + fault_rows, len(rows))
        for sensor in rng.integers(rows.shape[1], size=1 + (rows.shape[1] >= MIN_SENSORS_FOR_TWO_FAULTS)):
            size = rng.choice([-1, 1]) * MIN_FAULT_SIZE * (MAX_FAULT_SIZE / MIN_FAULT_SIZE) ** rng.random()
            match rng.choice(["bias", "drift", "noise"], p=[0.5, 0.25, 0.25]):
                case "bias":
                    rows[first:stop, sensor] += size
                case "drift":
                    rows[first:stop, sensor] += np.linspace(0, size, stop - first)
                case "noise":
                    rows[first:stop, sensor] += RELATIVE_NOISE_SIZE * size * rng.standard_normal(stop - first)
                    is_scored[first:stop, sensor] = False
            for edge in first, stop:
                is_scored[max(edge - 1, 0) : edge + 1, sensor] = False
