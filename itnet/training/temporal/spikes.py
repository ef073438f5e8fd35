"""Limits on a sensor's change from one reading to the next."""

import numpy as np

from itcore.temporal.spikes import create_spike_state, mask_spikes

STEP_QUANTILE, LIMIT_FACTOR = 0.9, 8.0  # for Gaussian steps, a limit of 13 standard deviations
MIN_STEP_COUNT = 10
NO_LIMIT = 1e7  # above any scaled reading


def estimate_spike_limits(rows: np.ndarray) -> np.ndarray:
    """Return the limits of `mask_spikes`. Steps of zero are ignored, so switching an on/off signal is no spike."""
    limits = np.full(rows.shape[1], NO_LIMIT)
    for sensor, column in enumerate(np.ascontiguousarray(rows.T, np.float32)):
        steps = np.abs(np.diff(column[~np.isnan(column)]))
        if len(steps := steps[steps > 0]) >= MIN_STEP_COUNT:
            limits[sensor] = LIMIT_FACTOR * np.partition(steps, rank := int(STEP_QUANTILE * len(steps)))[rank]
    return limits


def remove_spikes(rows: np.ndarray, is_contiguous: np.ndarray, limits: np.ndarray | None = None) -> np.ndarray:
    """Return a float64 copy of `rows` with NaN for isolated spikes. The `limits` are estimated by default."""
    rows, limits = np.array(rows, float, order="C"), estimate_spike_limits(rows) if limits is None else limits
    mask_spikes(rows, is_contiguous, limits, create_spike_state(rows.shape[1]), False)
    return rows
