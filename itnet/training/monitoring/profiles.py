"""What each sensor's own readings show: its role, invalid values, constant runs and range."""

from typing import Any, NamedTuple

import numpy as np

from itcore.preprocessing.sentinels import flag_sentinels, match_known_sentinels
from itnet.runtime.monitoring import model
from itnet.runtime.monitoring.extremes import N_PRECEDENTS
from itnet.runtime.monitoring.model import SensorProfiles
from itnet.runtime.scaling import Scaling
from itnet.runtime.table import Columns
from itnet.training.monitoring.angles import find_angles, group_angles, unwrap_angles
from itnet.training.monitoring.sample import Sample
from itnet.training.preprocessing.bounds import find_saturation_limits
from itnet.training.preprocessing.scaling import compute_extremes, compute_quantiles, fit_standard_scaling

MIN_FROZEN_LENGTH = 8
RUN_MARGIN = 3  # a frozen run is this many times as long as a healthy one
FAR_DEVIATIONS = 10  # as in the sentinel rule
STEP_QUANTILES = 0.25, 0.995
MAX_DECIMALS = 6
ZERO_BOUND_DISTANCE = 1.0  # of the lowest percentile from zero, in standard deviations
MIN_STEPS = 30  # to infer a role from


class Runs(NamedTuple):
    """The runs of equal readings in one column, without its missing values."""

    rows: np.ndarray  # of the readings
    values: np.ndarray
    lengths: np.ndarray


def find_runs(column: np.ndarray) -> Runs:
    rows = np.flatnonzero(column == column)
    starts = np.flatnonzero(np.diff(column[rows], prepend=np.nan))
    return Runs(rows, column[rows[starts]], np.diff(starts, append=len(rows)))


def fit_profiles(
    sample: Sample, columns: Columns, angles: Any, valid_ranges: np.ndarray
) -> tuple[SensorProfiles, Sample]:
    """Return the profiles, and the sample without its invalid and frozen readings."""
    values, is_temporal = sample.values, bool(sample.is_contiguous.any())
    values = np.where((values < valid_ranges[0]) | (values > valid_ranges[1]), np.nan, values)
    values[_find_sentinels(values)] = np.nan
    steps = _compute_step_sizes(values)
    is_repeat = sample.is_contiguous & ~(steps > 0).any(axis=1) & (np.count_nonzero(steps == 0, axis=1) > 1)
    repeats = find_runs(is_repeat.astype(float))
    max_repeated_rows = _compute_max_length(repeats.lengths[repeats.values > 0])
    n_sensors, is_fresh = columns.count, ~is_repeat & ~sample.is_isolated
    roles, rest_values = [], np.full((2, n_sensors), np.nan)
    error_constant, resolution, max_run_length = np.full((3, n_sensors), [[np.nan], [0], [np.inf]])
    fresh_columns = np.array(values.T, order="C")
    fresh_columns[:, ~is_fresh] = np.nan
    for sensor, column in enumerate(fresh_columns):
        runs = find_runs(column)
        roles.append(_infer_role(runs, is_temporal))
        if roles[-1] != model.MEASUREMENT:
            continue
        error_constant[sensor] = _find_error_constant(runs, values)
        is_reading = runs.values != error_constant[sensor]
        rest_values[:, sensor] = _find_rest_values(runs.values[is_reading], runs.lengths[is_reading])
        is_moving = (runs.values != rest_values[:, sensor, None]).all(axis=0)
        max_run_length[sensor] = _compute_max_length(runs.lengths[is_moving & is_reading])
        resolution[sensor] = _estimate_resolution(runs.values)
        is_invalid = ~is_reading | (is_moving & (runs.lengths > max_run_length[sensor]) & is_temporal)
        if is_invalid.any():
            values[runs.rows[np.repeat(is_invalid, runs.lengths)], sensor] = np.nan
    steps = _compute_step_sizes(values)[sample.is_contiguous | (np.arange(len(values)) == 0)]
    roles = _mark_control_loops(roles, steps)

    found_angles = find_angles(angles, columns, values, sample.is_contiguous)
    groups, directions = group_angles(values, found_angles)
    unwrapped = unwrap_angles(values, found_angles, groups, directions)
    scaling = fit_standard_scaling(unwrapped)
    centre = scaling.centre.copy()
    centre[found_angles.columns] = directions
    low, lower, upper, high = compute_quantiles(unwrapped, 0.01, 0.05, 0.95, 0.99)
    bounds = find_saturation_limits(values)
    # Readings that often come near zero and never pass it are an amount, such as a concentration.
    bounds[
        0, np.isinf(bounds[0]) & (compute_extremes(values)[0] >= 0) & (low < ZERO_BOUND_DISTANCE * scaling.scale)
    ] = 0
    bounds[:, found_angles.columns] = found_angles.starts, found_angles.starts + found_angles.periods
    usual_range = np.array([low, high])
    usual_range[:, found_angles.columns] = [[-np.inf], [np.inf]]  # an angle has no limit
    profiles = SensorProfiles(
        scaling=Scaling(centre, scaling.scale),
        roles=tuple(roles),
        angles=found_angles,
        angle_groups=groups,
        usual_deviation=np.minimum(np.nan_to_num(upper - lower) / 3.29 / scaling.scale, 1),
        usual_range=usual_range,
        bounds=bounds,
        rest_values=rest_values,
        error_constant=error_constant,
        resolution=resolution,
        step_range=compute_quantiles(np.where(steps > 0, steps, np.nan), *STEP_QUANTILES),
        max_run_length=max_run_length,
        max_repeated_rows=int(max_repeated_rows),
    )
    values[is_repeat & (np.repeat(repeats.lengths, repeats.lengths) > MIN_FROZEN_LENGTH)] = np.nan
    return profiles, sample._replace(values=values)


def _compute_step_sizes(values: np.ndarray) -> np.ndarray:
    steps = np.diff(values, axis=0, prepend=np.nan)
    return np.abs(steps, out=steps)


def _find_sentinels(values: np.ndarray) -> np.ndarray:
    """Apply the sentinel rule with quartiles that leave out the well-known values, however many there are."""
    head = values[:: 1 + len(values) // 2000]
    low, centre, high = compute_quantiles(np.where(match_known_sentinels(head), np.nan, head), 0.15, 0.5, 0.85)
    scale = np.where(high > low, (high - low) / 2, np.fmax(np.abs(centre), 1))
    return flag_sentinels(values, np.nan_to_num((values - np.nan_to_num(centre)) / scale))


def _infer_role(runs: Runs, is_temporal: bool) -> str:
    n_levels, steps = len(np.unique(runs.values[:1000])), np.diff(runs.values)
    if n_levels < 2:
        return model.CONSTANT if n_levels else model.EMPTY
    if n_levels == 2:
        return model.SWITCH if set(runs.values) <= {0, 1} or not is_temporal else model.SET_POINT
    if not is_temporal:
        return model.MEASUREMENT
    # A totalizer falls only when it is reset, by far more than it ever rises.
    falls = -steps[steps < 0]
    if len(steps) >= MIN_STEPS and len(falls) <= 0.05 * len(steps) and (falls > 10 * np.median(steps)).all():
        return model.COUNTER
    # Even a coarse measurement flickers between neighbouring levels.
    return model.SET_POINT if np.mean(runs.lengths >= MIN_FROZEN_LENGTH) >= 0.75 else model.MEASUREMENT


def _mark_control_loops(roles: list[str], steps: np.ndarray) -> list[str]:
    """A measurement that jumps when a set point changes, or one row later, is its controller's output or input."""
    set_points = np.flatnonzero(np.array(roles) == model.SET_POINT)
    if not len(set_points):
        return roles
    is_jump = steps > compute_quantiles(steps, 0.95)
    is_jump[:-1] |= is_jump[1:]
    is_in_loop = np.zeros(len(roles), bool)
    for set_point in set_points:
        if (is_change := steps[:, set_point] > 0).sum() >= N_PRECEDENTS:
            is_in_loop |= is_jump[is_change].mean(axis=0) >= 0.5 + 1 / is_change.sum()
    return [model.CONTROL_LOOP if flag and role == model.MEASUREMENT else role for role, flag in zip(roles, is_in_loop)]


def _find_error_constant(runs: Runs, values: np.ndarray) -> float:
    """Return an extreme other than zero that recurs far from all other readings, and that no other sensor follows."""
    for extreme in (runs.values.min(), runs.values.max()):
        is_extreme = runs.values == extreme
        if extreme == 0 or np.count_nonzero(is_extreme) < N_PRECEDENTS:
            continue
        others = runs.values[~is_extreme]
        if (
            len(np.unique(others[:1000])) >= MIN_STEPS
            and np.abs(others - extreme).min() > FAR_DEVIATIONS * others.std()
        ):
            is_shown = np.repeat(is_extreme, runs.lengths)
            with np.errstate(all="ignore"):
                low, high = compute_quantiles(values[runs.rows[~is_shown]], 0.02, 0.98)
                median = compute_quantiles(values[runs.rows[is_shown]], 0.5)[0]
            if not (((median < low) | (median > high)) & (median != extreme)).any():
                return extreme
    return np.nan


def _find_rest_values(values: np.ndarray, lengths: np.ndarray) -> tuple[float, float]:
    """Return the low and the high value at which the sensor stays repeatedly, and far longer than at other values."""
    if not (is_long := lengths > 1).any():
        return np.nan, np.nan
    levels, counts = np.unique(values, return_counts=True)
    stay_levels = levels.searchsorted(values[is_long])
    n_stays, n_rows = (np.bincount(stay_levels, weights, len(levels)) for weights in (None, lengths[is_long]))
    is_rest = (n_stays >= N_PRECEDENTS) & (n_rows > RUN_MARGIN * np.median(lengths) * counts)
    is_rest[[0, -1]] |= n_stays[[0, -1]] >= N_PRECEDENTS - 1
    is_rest |= n_rows > lengths.sum() / 2  # too little would be left to estimate it from
    is_low = np.arange(len(levels)) < len(levels) / 2
    weights = np.where([is_rest & is_low, is_rest & ~is_low], n_rows, 0)
    return tuple(np.where(weights.any(axis=1), levels[weights.argmax(axis=1)], np.nan))


def _compute_max_length(lengths: np.ndarray) -> float:
    """Return the length beyond which a run is frozen, from runs of which a few may be."""
    if len(lengths) < N_PRECEDENTS:
        return MIN_FROZEN_LENGTH - 1
    ordered = np.sort(lengths)
    usual_length = min(ordered[-N_PRECEDENTS], 4 * ordered[int(0.99 * (len(ordered) - 1))])
    return max(RUN_MARGIN * usual_length, MIN_FROZEN_LENGTH - 1)


def _estimate_resolution(run_values: np.ndarray) -> float:
    """Return the spacing of the levels of a sensor that revisits them, or else its last decimal, or else zero."""
    levels = np.unique(run_values[:4000])
    if 1 < len(levels) < 0.5 * min(len(run_values), 4000):
        return float(np.median(np.diff(levels)))
    multiples = levels[:100] * 10.0 ** np.arange(MAX_DECIMALS + 1)[:, None]
    is_whole = (np.abs(multiples - np.rint(multiples)) <= 2e-7 * np.abs(multiples)).all(axis=1)
    return 0.1 ** int(is_whole.argmax()) if is_whole.any() and np.abs(multiples[is_whole][0]).max() < 1e6 else 0.0
