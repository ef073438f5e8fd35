"""The largest errors that a healthy sensor shows repeatedly. A repair needs an error beyond one of them.

The scan's Student-t cannot describe a sensor whose true value jumps, such as a pump's flow or an analyser's output. So
the tail of each statistic is also measured directly, from its maxima over blocks of rows.
"""

import enum

import numpy as np

from itnet.runtime.monitoring.constants import Constants

N_PRECEDENTS = 3  # what a sensor has done this often is its normal behaviour; fewer times may be faults
RUN_ROWS = 16
BLOCK_ROWS = 128  # so that the rows of one excursion count about once


class Extreme(enum.IntEnum):
    """Each is a size in standard deviations."""

    RESIDUAL = 0  # one static residual
    LEVEL = 1  # the mean of RUN_ROWS static residuals
    JUMP = 2  # one innovation
    ROUGHNESS = 3  # the mean size of RUN_ROWS innovations


def estimate_extremes(diagnostics: np.ndarray) -> np.ndarray:
    """Return the limit of each Extreme, (4, n_sensors), from the detector's diagnostics of healthy rows."""
    n_rows, n_sensors = diagnostics.shape[1:]
    z_scores = diagnostics[0:4:2] / diagnostics[1:4:2]
    runs = z_scores[:, : n_rows - n_rows % RUN_ROWS].reshape(2, -1, RUN_ROWS, n_sensors).swapaxes(1, 2)
    level, roughness = (
        _extrapolate_maxima(_compute_robust_mean(values), BLOCK_ROWS // RUN_ROWS) for values in (runs[0], abs(runs[1]))
    )
    return np.array([_extrapolate_maxima(z_scores[0]), level, _extrapolate_maxima(z_scores[1]), roughness])


def measure_extremes(diagnostics: np.ndarray, jump: float | None) -> np.ndarray:
    """Return each Extreme of one error, from its sensor's diagnostics in its rows. `jump` is None for added noise."""
    residuals, innovations = (z[z == z] for z in diagnostics[0:4:2] / diagnostics[1:4:2])
    sizes = np.zeros(len(Extreme))
    if len(residuals):
        sizes[Extreme.RESIDUAL] = np.sort(np.abs(residuals))[3 * len(residuals) // 4]
    if jump is None:
        sizes[Extreme.ROUGHNESS] = _compute_robust_mean(np.abs(innovations))
    else:
        sizes[Extreme.LEVEL] = _compute_robust_mean(residuals) if len(residuals) >= RUN_ROWS else 0
        sizes[Extreme.JUMP] = abs(jump) / np.median(diagnostics[3])
    return sizes


def find_repeated_maxima(values: np.ndarray, block_rows: int = BLOCK_ROWS) -> np.ndarray:
    """Return the sizes that each column reaches in N_PRECEDENTS blocks and in three times as many, or else zero."""
    maxima = np.fmax.reduceat(np.abs(values), np.arange(0, len(values), block_rows))
    descending = -np.sort(-np.pad(np.fmax(maxima, 0), [(0, 3 * N_PRECEDENTS), (0, 0)]), axis=0)
    return descending[[N_PRECEDENTS - 1, 3 * N_PRECEDENTS - 1]]


def _extrapolate_maxima(values: np.ndarray, block_rows: int = BLOCK_ROWS) -> np.ndarray:
    """Return a size that each column is unlikely to reach. The heavier its tail, the wider the margin."""
    high, low = find_repeated_maxima(values, block_rows)
    return high * np.clip(np.where(low > 0, high / (low + 1e-9), 1), *Constants.extreme_margins)


def _compute_robust_mean(z_scores: np.ndarray) -> np.ndarray:
    """Return the square of the mean signed square root, which one outlier hardly affects. NaN counts as zero."""
    return np.copysign(np.sqrt(np.fmax(np.abs(z_scores), 0)), z_scores).mean(axis=0) ** 2
