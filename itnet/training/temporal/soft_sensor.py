"""Fitting of a soft sensor: forward selection among moving averages of the other sensors, at all dead times."""

import numpy as np

from itnet.runtime.temporal.autoregression import Autoregression, TemporalGroup
from itnet.runtime.temporal.soft_sensor import SoftSensor
from itnet.training.temporal.lags import MAX_DEAD_TIME

# (lag, width): the mean of `width` rows, the latest of which is `lag` rows earlier.
CANDIDATES = np.array([(lag, width) for width in (1, 4, 16) for lag in range(0, MAX_DEAD_TIME + 1, -(-width // 2))])
MAX_TERMS, MIN_READINGS_PER_TERM = 12, 5
MAX_SOURCES, MAX_READINGS, MAX_SCREENING_READINGS = 32, 1000, 200
OUTLIER_THRESHOLD = 5.0  # in robust standard deviations of the residuals
MAX_CORRELATION, MIN_VARIANCE = 0.99, 1e-8


def fit_soft_sensors(
    rows: np.ndarray, filled: np.ndarray, positions: np.ndarray, columns: np.ndarray, source_columns: np.ndarray
) -> tuple[SoftSensor, ...]:
    """Fit each of `columns` of `rows` on the `source_columns` of `filled`, which have no missing values."""
    if not len(columns):
        return ()
    averager = _Averager(filled[:, source_columns], positions)
    return tuple(_fit_soft_sensor(rows[:, column], column, averager, source_columns) for column in columns)


class _Averager:
    """Evaluates the candidates from cumulative sums."""

    def __init__(self, sources: np.ndarray, positions: np.ndarray) -> None:
        self.sums, self.positions = np.pad(sources.T.cumsum(axis=1, dtype=float), ((0, 0), (1, 0))), positions

    def compute_features(self, rows: np.ndarray, sources: np.ndarray) -> np.ndarray:
        """Return (len(sources), len(CANDIDATES), len(rows)). An average is cut off at the start of its series."""
        lags, widths = CANDIDATES.T[:, :, None]
        last, first = (rows - np.minimum(offset, self.positions[rows]) for offset in (lags, lags + widths - 1))
        counts = last + 1 - first
        return np.array(
            [(self.sums[k].take(last + 1) - self.sums[k].take(first)) / counts for k in sources], np.float32
        )


def _fit_soft_sensor(values: np.ndarray, column: int, averager: _Averager, source_columns: np.ndarray) -> SoftSensor:
    observed = np.flatnonzero(~np.isnan(values))
    rows = observed[:: -(-len(observed) // MAX_READINGS)]
    targets, sources = values[rows].astype(float), _screen_sources(values, observed, averager)
    features = averager.compute_features(rows, sources).reshape(-1, len(rows))
    # Start from the readings near the median, then keep those that the first regression explains.
    residuals = targets - np.median(targets)
    for _ in range(2):
        is_inlier = _find_inliers(residuals)
        terms = _select_terms(features[:, is_inlier], targets[is_inlier])
        design = np.column_stack([np.ones(len(rows)), features[terms].T])
        weights = np.linalg.lstsq(design[is_inlier], targets[is_inlier])[0]
        residuals = targets - design @ weights

    source_indices, candidates = np.divmod(terms, len(CANDIDATES))
    lags, widths = CANDIDATES[candidates].T
    is_inlier = _find_inliers(residuals)
    residual_models = _fit_residual_models(residuals[is_inlier], rows[is_inlier], weights[0], len(terms))
    return SoftSensor(
        source_columns[sources[source_indices]].repeat(widths),
        np.array([*range(lag, lag + width) for lag, width in zip(lags, widths)], np.int64),
        (weights[1:] / widths).repeat(widths),
        TemporalGroup(np.array([column]), residual_models),
    )


def _find_inliers(residuals: np.ndarray) -> np.ndarray:
    # The 0.9 quantile of |z| is 1.645; unlike the median, it is not 0 for most on/off signals.
    limit = OUTLIER_THRESHOLD * np.quantile(np.abs(residuals), 0.9) / 1.645
    return np.abs(residuals) <= limit


def _screen_sources(values: np.ndarray, observed: np.ndarray, averager: _Averager) -> np.ndarray:
    """Return the MAX_SOURCES sources with the largest correlation at any dead time."""
    sources = np.arange(len(averager.sums))
    if len(sources) <= MAX_SOURCES:
        return sources
    rows = observed[:: -(-len(observed) // MAX_SCREENING_READINGS)]
    targets, scores = values[rows] - values[rows].mean(), []
    for chunk in np.array_split(sources, len(sources) // MAX_SOURCES):
        features = averager.compute_features(rows, chunk)
        scores += [*((features @ targets) ** 2 / (features.var(axis=2) + MIN_VARIANCE)).max(axis=1)]
    return np.sort(np.argsort(scores)[-MAX_SOURCES:])


def _select_terms(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Add the row of `features` that most reduces the squared error, while the extended BIC falls."""
    n_candidates, n_readings = features.shape
    features, residuals = features - features.mean(axis=1, keepdims=True), targets - targets.mean()
    norms = np.einsum("ij,ij->i", features, features).astype(float)
    min_norms, basis = 1e-4 * norms + MIN_VARIANCE, np.zeros((0, n_readings))
    terms: list[int] = []
    while len(terms) < min(MAX_TERMS, n_readings // MIN_READINGS_PER_TERM):
        gains = (features @ residuals.astype(np.float32)) ** 2 / np.maximum(norms, min_norms)
        best, error = int(gains.argmax()), residuals @ residuals
        # Readings with correlated residuals count as fewer independent ones.
        correlation = _estimate_correlation(residuals) if terms else 0.0
        n_independent = n_readings * (1 - correlation**2) / (1 + correlation**2)
        if gains[best] <= -error * np.expm1(-np.log(n_readings * n_candidates) / max(n_independent, n_readings**0.75)):
            break
        direction = features[best] - basis.T @ (basis @ features[best])
        direction /= np.linalg.norm(direction)
        norms -= (features @ direction.astype(np.float32)) ** 2
        basis, residuals = np.vstack([basis, direction]), residuals - direction * (direction @ residuals)
        terms.append(best)
    return np.array(terms, np.intp)


def _estimate_correlation(residuals: np.ndarray) -> float:
    """Return the correlation of consecutive residuals, from 0 to MAX_CORRELATION."""
    return float(np.clip(residuals[1:] @ residuals[:-1] / (residuals @ residuals + MIN_VARIANCE), 0, MAX_CORRELATION))


def _fit_residual_models(
    residuals: np.ndarray, rows: np.ndarray, mean: float, n_terms: int
) -> tuple[Autoregression, Autoregression]:
    """Return the models of order 0 and 1 of a first-order process that is sampled at `rows`."""
    variance = residuals @ residuals / max(len(residuals) - 2 * n_terms - 1, 1) + MIN_VARIANCE
    coefficient = _estimate_correlation(residuals) ** (1 / np.median(np.diff(rows))) if len(rows) > 1 else 0.0
    precision, lags = np.array([[1 / variance]]), np.array([1])
    return (
        Autoregression(lags[:0], np.zeros((0, 1, 1)), np.array([mean]), precision),
        Autoregression(
            lags,
            np.full((1, 1, 1), coefficient),
            np.array([mean * (1 - coefficient)]),
            precision / (1 - coefficient**2),
        ),
    )
