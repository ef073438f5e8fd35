"""Selection of an autoregression's lags: the last few rows, the strongest period, and dead times between sensors.

A period or dead time must show in both halves of the rows, because one event can produce either by chance.
"""

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view

from itnet.runtime.temporal.segments import compute_positions
from itnet.training.temporal.spikes import remove_spikes

SHORT_LAGS = (1, 2, 3)
MIN_ROWS_PER_LAG = 8
MAX_PERIOD, MIN_CYCLES = 400, 8
N_MULTIPLES, MIN_CONTRAST = 3, 0.03
FUNDAMENTAL_FRACTION = 0.6  # of the largest contrast; odd multiples of a period have as much contrast as the period
MAX_DEAD_TIME, MAX_DEAD_TIME_COUNT = 128, 3
MIN_EXPLAINED_FRACTION = 0.25  # of what the other sensors of a row leave unexplained
MIN_TARGET_ROWS, MAX_TARGET_ROWS = 200, 2000
MAX_MAGNITUDE = 5.0  # readings are clipped to it
RIDGE = 1e-4
WINDOW_COLUMNS = 256  # lags times sensors in one product


def select_lags(rows: np.ndarray, is_contiguous: np.ndarray) -> np.ndarray:
    """Return ascending lags for scaled `rows` with NaN. At least half of the rows have that many rows before them."""
    positions = compute_positions(is_contiguous)
    max_lag = int(np.median(positions))
    n_short_lags = max(min(max_lag, len(rows) // MIN_ROWS_PER_LAG), int(positions.any()))
    lags = list(SHORT_LAGS[:n_short_lags])
    rows = remove_spikes(rows, is_contiguous).clip(-MAX_MAGNITUDE, MAX_MAGNITUDE).astype(np.float32)
    if period := _find_period(rows, min(MAX_PERIOD, len(rows) // MIN_CYCLES, max_lag - 1)):
        lags += [period - 1, period, period + 1]
    lags += _find_dead_times(_interpolate_columns(rows), positions, min(MAX_DEAD_TIME, max_lag), lags)
    return np.unique(np.array(lags, np.int64))


def _interpolate_columns(rows: np.ndarray) -> np.ndarray:
    """Return a copy with NaN replaced by linear interpolation, or by 0 in an empty column."""
    columns = np.array(rows.T, order="C")
    for column in columns:
        missing, observed = np.flatnonzero(np.isnan(column)), np.flatnonzero(~np.isnan(column))
        column[missing] = np.interp(missing, observed, column[observed]) if len(observed) else 0
    return np.ascontiguousarray(columns.T)


def _find_period(rows: np.ndarray, max_period: int) -> int:
    """Return the shortest period with nearly the largest contrast, or 0.

    A period's contrast is the mean autocorrelation at its first few multiples, minus that halfway between them.
    """
    periods = np.arange(SHORT_LAGS[-1], max_period + 1)
    if not len(periods):
        return 0
    peaks, half_periods = np.arange(1, N_MULTIPLES + 1)[:, None] * periods, periods // 2
    contrasts = np.full(len(periods), np.inf)
    for half in np.array_split(rows, 2):
        correlations = _compute_autocorrelation(half, (N_MULTIPLES + 1) * max_period)
        troughs = (correlations[peaks - half_periods] + correlations[peaks + half_periods]) / 2
        contrasts = np.minimum(contrasts, (correlations[peaks] - troughs).mean(axis=0))
    if contrasts.max() < MIN_CONTRAST:
        return 0
    is_strong = np.append(contrasts >= FUNDAMENTAL_FRACTION * contrasts.max(), False)
    start = is_strong.argmax()
    period = int(periods[start + contrasts[start : start + is_strong[start:].argmin()].argmax()])
    # Contrast at twice the period means that alternate cycles differ, as with two daily peaks of demand.
    return 2 * period if (contrasts[periods == 2 * period] >= MIN_CONTRAST).any() else period


def _compute_autocorrelation(rows: np.ndarray, max_lag: int) -> np.ndarray:
    """Return the sensors' pooled autocorrelation at lags 0 to `max_lag`.

    It comes from the squared differences of observed pairs, because filling would imprint the pattern of the gaps.
    """
    is_observed = ~np.isnan(rows.T)
    values = np.where(is_observed, rows.T, 0)
    size = scipy.fft.next_fast_len(len(rows) + max_lag, real=True)
    ones, linear, squares = (scipy.fft.rfft(part.astype(float), size) for part in (is_observed, values, values**2))
    spectra = (np.abs(ones) ** 2).sum(axis=0), ((ones * squares.conj()).real - np.abs(linear) ** 2).sum(axis=0)
    n_pairs, semivariances = scipy.fft.irfft(spectra, size)[:, : max_lag + 1]
    return (n_pairs - semivariances) / (n_pairs + 1)


def _find_dead_times(filled: np.ndarray, positions: np.ndarray, max_lag: int, known_lags: list[int]) -> list[int]:
    """Return the lags at which one sensor explains much of another, given all other sensors of the current row."""
    n_sensors, targets = filled.shape[1], np.flatnonzero(positions >= max_lag)
    if n_sensors < 2 or max_lag <= SHORT_LAGS[-1] or len(targets) < MIN_TARGET_ROWS + 4 * n_sensors:
        return []
    halves = np.array_split(targets[:: -(-len(targets) // MAX_TARGET_ROWS)], 2)
    explained = np.minimum(*(_compute_explained_fractions(filled, half, max_lag) for half in halves))
    # Only a gain over the lags that the model already has counts.
    gains = explained.max(axis=0) - explained[[0, *(lag for lag in known_lags if lag <= max_lag)]].max(axis=0)
    best_lags = explained.argmax(axis=0)
    dead_times: list[int] = []
    while len(dead_times) < MAX_DEAD_TIME_COUNT and gains.max() > MIN_EXPLAINED_FRACTION:
        dead_times.append(int(best_lags.flat[gains.argmax()]))
        gains[np.abs(best_lags - dead_times[-1]) <= 1] = 0
    return dead_times


def _compute_explained_fractions(filled: np.ndarray, targets: np.ndarray, max_lag: int) -> np.ndarray:
    """Return the squared partial correlations [lag, sensor, lagged sensor] in the `targets` rows."""
    n_sensors, ridge = filled.shape[1], RIDGE * len(targets)
    centred = filled - filled[targets].mean(axis=0)
    current = centred[targets].astype(float)
    # With basis = current L^-T orthonormal, basis L^-1 holds each sensor's residual given the others.
    inverse_factor = np.linalg.inv(np.linalg.cholesky(current.T @ current + ridge * np.eye(n_sensors)))
    basis = (current @ inverse_factor.T).astype(np.float32)
    to_residuals = (inverse_factor / np.linalg.norm(inverse_factor, axis=0)).T
    explained = np.zeros((max_lag + 1, n_sensors, n_sensors))
    for first in range(1, max_lag + 1, step := max(WINDOW_COLUMNS // n_sensors, 1)):
        lags = np.arange(first, min(first + step, max_lag + 1))
        windows = sliding_window_view(centred.ravel(), len(lags) * n_sensors)[::n_sensors]
        lagged = windows[targets - lags[-1]]  # each row holds consecutive rows, from the longest lag down
        projections = basis.T @ lagged
        remainders = np.einsum("ij,ij->j", lagged, lagged) - (projections**2).sum(axis=0) + ridge
        products = (to_residuals @ projections) ** 2
        fractions = products / (np.abs(remainders) + products)
        explained[lags[::-1]] = fractions.reshape(n_sensors, len(lags), n_sensors).swapaxes(0, 1)
    explained[:, np.arange(n_sensors), np.arange(n_sensors)] = 0
    return explained
