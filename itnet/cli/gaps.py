"""Estimate the gaps of a table with the temporal model."""

import warnings
from typing import Any, NamedTuple

import numpy as np

import itnet
from itnet.io.numbers import BoolArray, FloatArray
from itnet.io.reader import ParsedTable
from itnet.runtime.monitoring.model import COUNTER
from itnet.runtime.monitoring.monitor import Monitor
from itnet.runtime.monitoring.results import Findings, Status
from itnet.runtime.temporal.imputer import TemporalImputer
from itnet.runtime.temporal.reliability import MAX_STD_RATIO, find_unreliable_cells

# With fewer rows, or fewer readings in a column, the file teaches the temporal model less than the monitor knows.
MIN_TEMPORAL_ROWS = 50


class FilledGaps(NamedTuple):
    """Each is (n_rows, n_sensors). Where `is_left_empty`, `values` and `std` are NaN."""

    values: np.ndarray
    std: np.ndarray
    is_left_empty: np.ndarray


def fill_gaps(
    values: np.ndarray, times: Any, model: TemporalImputer | None = None, keep_unreliable: bool = False, **options: Any
) -> FilledGaps:
    """Fill `values`, whose rows are in time order, leaving empty the gaps that have no reliable estimate.

    `times` may be None. Without a `model`, one is fitted on `values` with the `options` of TimeSeriesImputer.
    """
    is_missing = np.isnan(values)
    if not is_missing.any():
        return FilledGaps(values, np.zeros_like(values), is_missing)
    model = model or itnet.TimeSeriesImputer(**options).fit(values, times=times).model_
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the training data had no values")  # `is_left_empty` reports those columns
        filled, std = model.impute(values, True, options.get("n_threads") or 0, times=times)
    is_left_empty = np.isnan(filled)
    if not keep_unreliable:
        is_left_empty |= find_unreliable_cells(values, filled, std, model.base_models.column_std)
    filled[is_left_empty] = std[is_left_empty] = np.nan
    return FilledGaps(filled, std, is_left_empty)


def estimate_gaps(
    table: ParsedTable, monitor: Monitor, findings: Findings, is_gap: BoolArray, **options: Any
) -> FloatArray:
    """Return an estimate for each cell in `is_gap`, or NaN if it has no reliable one. Rows are in time order.

    `options` are parameters of TimeSeriesImputer.
    """
    model, values, times = monitor.detector_model, table.values[table.time_order], table.ordered_times
    if not (model.settings.time_ordered and len(values) >= MIN_TEMPORAL_ROWS and is_gap.any()):
        return findings.rectified[is_gap]
    # A sensor that is never repaired has no confirmed faults, so all of its flagged readings are masked.
    masked = np.where(findings.changed | findings.faulty & ~model.repairs_faults, np.nan, values)
    if np.isnan(masked).all():
        return findings.rectified[is_gap]
    angles = dict(zip(model.profiles.angles.columns.tolist(), model.profiles.angles.periods.tolist()))
    times = None if times is None or times[0] == times[-1] else times
    estimates = fill_gaps(masked, times, angles=angles or None, **options).values

    is_sparse = np.count_nonzero(~np.isnan(masked), axis=0) < MIN_TEMPORAL_ROWS
    for column in np.flatnonzero(is_sparse & (monitor.redundancy > 1 - MAX_STD_RATIO**2)):
        is_reliable = findings.std[:, column] < MAX_STD_RATIO * model.profiles.scaling.scale[column]
        is_reliable &= np.isin(findings.status, [Status.HEALTHY, Status.SENSOR]) & findings.changed[:, column]
        estimates[is_reliable, column] = findings.rectified[is_reliable, column]
    # An interpolated counter might decrease.
    estimates[:, model.profiles.has_role(COUNTER)] = np.nan
    if not table.is_grid:
        estimates[_find_stopped_cells(np.isnan(values), table.unfillable_mask[table.time_order])] = np.nan
    return np.clip(estimates, *model.settings.valid_ranges, out=estimates)[is_gap]


def _find_stopped_cells(is_missing: BoolArray, is_status_word: BoolArray) -> BoolArray:
    """Return the cells in a column's gap, or in a row without readings, that contains a status word such as OFF."""
    is_stopped = np.zeros(is_missing.shape, bool)
    is_stopped[is_missing.all(axis=1) & is_status_word.any(axis=1)] = True
    for column in np.flatnonzero(is_status_word.any(axis=0)):
        gap_labels = np.cumsum(~is_missing[:, column])
        is_stopped[:, column] |= np.isin(gap_labels, gap_labels[is_status_word[:, column]])
    return is_stopped
