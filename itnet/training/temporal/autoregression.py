"""Fitting of vector autoregressions to scaled rows with missing values and outliers, by stochastic EM.

Each iteration fills the missing cells with one posterior sample, weights the rows as a Student-t likelihood does, and
regresses each row on its lags. A sensor's own lags are not penalised. What they leave is ridge-regressed on all lags,
with each sensor's penalty chosen by generalised cross-validation.

The coefficients are not forced to be stable: on plant data, shrinking a root of 1.004 to 1 raised the error of short
gaps by a sixth. Inference bounds the estimates instead, by a prior on each missing cell and by the sensor's range.
"""

from typing import Any, NamedTuple

import numpy as np

from itcore.linalg.missing_cells import MissingCells
from itcore.temporal.smoother import smooth
from itnet.runtime.temporal.autoregression import Autoregression, whiten_models
from itnet.runtime.temporal.segments import compute_positions, split_segments
from itnet.runtime.threads import map_in_threads
from itnet.training.linalg.covariance import fit_gaussian
from itnet.training.temporal.lags import SHORT_LAGS, select_lags
from itnet.training.temporal.spikes import remove_spikes

MIN_ITERATIONS, ITERATIONS_PER_MISSING_FRACTION = 2, 22
AVERAGED_FRACTION = 0.3  # the last iterations' moments are averaged, which reduces the sampling noise
LOW_ORDER_INTERVAL = 4  # iterations between refits of the models with fewer lags, which few rows use
SAMPLE_TOLERANCE = 0.1  # of the solver, in posterior standard deviations
DEGREES_OF_FREEDOM = 8.0
MIN_WEIGHT = 0.05  # without it, the variance of a sensor that rarely moves would collapse to 0
MAX_LEVERAGE = 10.0  # rows that involve a larger scaled value are down-weighted
PENALTIES = np.logspace(-6, 2, 17)
PARAMETER_COST = 1.5  # plain generalised cross-validation, at 1, tends to penalise too little
MAX_INITIAL_ROWS, INITIAL_RIDGE = 4000, 1e-3
VARIANCE_FLOOR = 1e-4  # added to each innovation variance, as a fraction of it and of the sensor's step variance
MIN_STEP_VARIANCE, MAX_STEP_ROWS = 1e-6, 8
MIN_LOG_PRECISION_GAIN = 0.01  # times the square root of the number of sensors
MIN_TARGET_ROWS, CHUNK_ROWS = 2, 2048


class LaggedMoments(NamedTuple):
    """Weighted moments of the vector (y[t], y[t - lags[0]], y[t - lags[1]], ...)."""

    mean: np.ndarray
    covariance: np.ndarray
    n_rows: int


def fit_autoregression(
    rows: np.ndarray, is_contiguous: np.ndarray, lags: Any = None, n_threads: int = 0
) -> Autoregression:
    """Return the model with all lags. See `fit_nested_autoregressions`."""
    return fit_nested_autoregressions(rows, is_contiguous, lags, n_threads)[-1]


def fit_nested_autoregressions(
    rows: np.ndarray, is_contiguous: np.ndarray, lags: Any = None, n_threads: int = 0
) -> tuple[Autoregression, ...]:
    """Return one model for each prefix of `lags`, from no lag to all.

    By default the lags are those of `select_lags`, without the longest ones if they do not improve the likelihood.

    `rows` is (n_rows, n_sensors), of about zero mean and unit variance, with NaN where missing. `is_contiguous[t]` says
    that row t directly follows row t - 1. The result is deterministic, and does not depend on the column order.
    """
    return cross_fit_autoregressions(rows, is_contiguous, np.zeros((0, len(rows)), bool), lags, n_threads)[0]


def cross_fit_autoregressions(
    rows: np.ndarray, is_contiguous: np.ndarray, is_held_out: np.ndarray, lags: Any, n_threads: int
) -> list[tuple[Autoregression, ...]]:
    """Return the result of `fit_nested_autoregressions`, then one without each fold of `is_held_out` (n_folds, n_rows).

    They share the lags, the row weights and the samples of the missing cells, so a fold needs no EM. They also share
    the model without lags: it measures the rows' misfit, which is in sample in the training data's gaps.
    """
    is_contiguous = np.append(False, np.asarray(is_contiguous, bool)[1:])
    # The random samples and the rounding depend on the column order, so work in an order that the data define.
    order = np.argsort(np.nansum(np.abs(np.array(rows.T, float, order="C")) * np.arange(len(rows)), axis=1))
    rows = rows.take(order, axis=1)
    candidate_lags = select_lags(rows, is_contiguous) if lags is None else np.asarray(lags, np.int64)
    rows = remove_spikes(rows, is_contiguous)
    step_variances = _estimate_step_variances(rows)
    models, fold_moments = _run_em(rows, is_contiguous, is_held_out, candidate_lags, step_variances, n_threads)
    if lags is None:
        models = _drop_unused_lags(models)
    fold_models = [
        [models[0], *(_regress(moments, model.lags, step_variances) for model in models[1:])] if moments else models
        for moments in fold_moments
    ]
    inverse = np.argsort(order)
    return [tuple(_permute_sensors(model, inverse) for model in nested) for nested in (models, *fold_models)]


def _permute_sensors(model: Autoregression, order: np.ndarray) -> Autoregression:
    pairs = np.ix_(order, order)
    return Autoregression(model.lags, model.coefficients[:, *pairs], model.intercept[order], model.precision[pairs])


def _drop_unused_lags(models: list[Autoregression]) -> list[Autoregression]:
    log_precisions = np.array([np.linalg.slogdet(model.precision)[1] for model in models])
    is_sufficient = log_precisions >= log_precisions.max() - MIN_LOG_PRECISION_GAIN * models[0].n_sensors ** 0.5
    return models[: max(int(is_sufficient.argmax()), len(SHORT_LAGS)) + 1]


def _run_em(
    rows: np.ndarray,
    is_contiguous: np.ndarray,
    is_held_out: np.ndarray,
    lags: np.ndarray,
    step_variances: np.ndarray,
    n_threads: int,
) -> tuple[list[Autoregression], list[LaggedMoments | None]]:
    """Return the nested models, and the moments without each fold; None where that leaves too few rows."""
    max_lag, is_missing = int(lags.max(initial=0)), np.isnan(rows)
    has_readings = ~is_missing.all(axis=1)
    targets = np.flatnonzero(has_readings & (compute_positions(is_contiguous) >= max_lag))
    models = _create_initial_models(rows[has_readings], lags, float(np.median(step_variances)), n_threads)
    if len(targets) < MIN_TARGET_ROWS:
        return models, [None] * len(is_held_out)
    parts = [targets[mask[targets]] for mask in is_held_out] or [targets]
    missing_fraction = np.sqrt(np.mean(is_missing[has_readings].mean(axis=0) ** 2))
    n_iterations = MIN_ITERATIONS + round(ITERATIONS_PER_MISSING_FRACTION * missing_fraction)
    n_averaged = max(1, int(AVERAGED_FRACTION * n_iterations))
    missing = MissingCells(is_missing)
    estimates = np.empty(len(missing.cells))
    segments, rng, sample = split_segments(missing, is_contiguous, max_lag), np.random.default_rng(0), rows.copy()
    for n_remaining in reversed(range(n_iterations)):
        noise = rng.standard_normal(rows.shape, np.float32)
        smooth(whiten_models(models), rows, missing, segments, estimates, None, noise, SAMPLE_TOLERANCE, n_threads)
        sample.put(missing.cells, estimates)
        if n_remaining >= n_averaged - 1:
            scatters = 0.0
        scatters += _compute_scatters(sample, parts, models[-1], n_threads)
        moments = _convert_scatter(np.sum(scatters, axis=0), len(targets))
        for order in range(0 if n_remaining % LOW_ORDER_INTERVAL == 0 else len(lags), len(lags) + 1):
            models[order] = _regress(moments, lags[:order], step_variances)
    counts = [len(targets) - len(part) for part in parts[: len(is_held_out)]]
    return models, [
        _convert_scatter(np.delete(scatters, fold, 0).sum(axis=0), count) if count >= MIN_TARGET_ROWS else None
        for fold, count in enumerate(counts)
    ]


def _estimate_step_variances(rows: np.ndarray) -> np.ndarray:
    """Return each sensor's mean squared change per row, as if it were a random walk; 1 for a constant sensor."""
    variances = np.ones(rows.shape[1])
    for sensor, column in enumerate(np.array(rows.T, float, order="C").clip(-MAX_LEVERAGE, MAX_LEVERAGE)):
        observed = np.flatnonzero(~np.isnan(column))
        if total := np.sum(np.diff(column[observed]) ** 2):
            variances[sensor] = total / np.diff(observed).clip(max=MAX_STEP_ROWS).sum()
    return variances.clip(MIN_STEP_VARIANCE, 1)


def _create_initial_models(
    rows: np.ndarray, lags: np.ndarray, step_variance: float, n_threads: int
) -> list[Autoregression]:
    """Return first-order processes with the covariance of `rows`.

    From independent sensors, EM would need many iterations to forget its first samples in the long gaps.
    """
    n = rows.shape[1]
    sample = np.zeros((1, n)) if not len(rows) else rows[:: -(-len(rows) // MAX_INITIAL_ROWS)]
    sample = np.where(np.isnan(sample).all(axis=0), 0, sample.clip(-MAX_LEVERAGE, MAX_LEVERAGE))
    covariance = fit_gaussian(sample, None, n_threads).covariance
    precision = np.linalg.inv(covariance + (INITIAL_RIDGE + (n / len(sample)) ** 2) * np.eye(n))
    coefficients, step_variance = np.zeros((len(lags), n, n)), max(step_variance, INITIAL_RIDGE)
    coefficients[:1] = np.sqrt(1 - step_variance) * np.eye(n)
    return [
        Autoregression(lags[:order], coefficients[:order], np.zeros(n), precision / (step_variance if order else 1))
        for order in range(len(lags) + 1)
    ]


def _compute_scatters(sample: np.ndarray, parts: list[np.ndarray], model: Autoregression, n_threads: int) -> np.ndarray:
    """Return the weighted sum of [x, 1]' [x, 1] over each part's rows, where x is the vector of `LaggedMoments`.

    `sample` is complete, and the weights depend on its innovations under `model`.
    """
    n, all_lags = model.n_sensors, np.append(0, model.lags)
    size, lower = n * len(all_lags), np.linalg.cholesky(model.precision)
    whitening = np.vstack([np.eye(n), *-model.coefficients.transpose(0, 2, 1)]) @ lower
    magnitudes = np.maximum(np.abs(sample.T, order="C").max(axis=0), MAX_LEVERAGE)

    def sum_chunk(chunk: np.ndarray) -> np.ndarray:
        lagged = sample.take(chunk[:, None] - all_lags, axis=0).reshape(len(chunk), -1)
        innovations = lagged @ whitening - model.intercept @ lower
        distances = np.einsum("ij,ij->i", innovations, innovations)
        weights = np.maximum((DEGREES_OF_FREEDOM + n) / (DEGREES_OF_FREEDOM + distances), MIN_WEIGHT)
        weights *= np.square(np.square(MAX_LEVERAGE / magnitudes.take(chunk - all_lags[:, None]).max(axis=0)))
        scatter = np.empty((size + 1, size + 1))
        scatter[-1] = scatter[:, -1] = np.append(weights @ lagged, weights.sum())
        lagged *= np.sqrt(weights)[:, None]
        scatter[:-1, :-1] = lagged.T @ lagged
        return scatter

    chunks = [(k, part[i : i + CHUNK_ROWS]) for k, part in enumerate(parts) for i in range(0, len(part), CHUNK_ROWS)]
    scatters = np.zeros((len(parts), size + 1, size + 1))
    for (k, _), scatter in zip(chunks, map_in_threads(sum_chunk, [chunk for _, chunk in chunks], n_threads)):
        scatters[k] += scatter
    return scatters


def _convert_scatter(scatter: np.ndarray, n_rows: int) -> LaggedMoments:
    averages = scatter / scatter[-1, -1]
    mean = averages[-1, :-1]
    return LaggedMoments(mean, averages[:-1, :-1] - np.outer(mean, mean), n_rows)


def _regress(moments: LaggedMoments, lags: np.ndarray, step_variances: np.ndarray) -> Autoregression:
    n, order = len(step_variances), len(lags)
    size = (order + 1) * n
    covariance, weights, n_parameters = moments.covariance[:size, :size], np.zeros((0, n)), np.ones(n)
    if order:
        weights, n_parameters = _solve_shrunk_regression(covariance, moments.n_rows, step_variances)
    coefficients = weights.reshape(order, n, n).transpose(0, 2, 1)
    to_innovations = np.vstack([np.eye(n), -weights])
    inflation = 1 / np.maximum(1 - n_parameters / moments.n_rows, 0.1)  # from in-sample to out-of-sample error
    innovation_covariance = to_innovations.T @ covariance @ to_innovations * np.outer(inflation, inflation)
    # With few rows, the smallest eigenvalues of a sample covariance are too small.
    shrinkage = VARIANCE_FLOOR + (n / moments.n_rows) ** 2
    innovation_covariance += np.diag(
        shrinkage * np.abs(innovation_covariance.diagonal()) + VARIANCE_FLOOR * step_variances
    )
    precision = np.linalg.inv(innovation_covariance)
    return Autoregression(lags, coefficients, moments.mean[:size] @ to_innovations, (precision + precision.T) / 2)


def _solve_shrunk_regression(
    covariance: np.ndarray, n_rows: int, step_variances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights, (n_lags * n, n), and each sensor's effective number of parameters."""
    n = len(step_variances)
    order, gram, cross = len(covariance) // n - 1, covariance[n:, n:], covariance[n:, :n]
    sensors = np.arange(n)[:, None]
    own = sensors + n * np.arange(order)
    own_grams = gram[own[:, :, None], own[:, None, :]] + (step_variances / n_rows)[:, None, None] * np.eye(order)
    weights = np.zeros_like(cross)
    weights[own, sensors] = np.linalg.solve(own_grams, cross[own, sensors][..., None])[..., 0]
    remaining_cross = cross - gram @ weights
    remaining_variance = covariance.diagonal()[:n] - (weights * (cross + remaining_cross)).sum(axis=0)

    # The penalty applies to the first lag and the differences of successive lags, standardized, and grows with lag.
    differences = np.eye(order) - np.eye(order, k=1)
    basis_gram = _transform_lags(differences.T, _transform_lags(differences.T, gram).T)
    scales = np.maximum(basis_gram.diagonal(), np.tile(step_variances, order)) ** -0.5
    scales /= np.arange(1, order + 1).repeat(n)
    eigenvalues, eigenvectors = np.linalg.eigh(basis_gram * np.outer(scales, scales))
    eigenvalues, directions = eigenvalues.clip(0), _transform_lags(differences, scales[:, None] * eigenvectors)
    projections = directions.T @ remaining_cross
    gains = 1 / (eigenvalues + PENALTIES[:, None])
    errors = remaining_variance - (2 * gains - eigenvalues * gains**2) @ projections**2
    n_parameters = gains @ eigenvalues + order + 1
    scores = np.maximum(errors, 1e-12) / np.maximum(1 - PARAMETER_COST * n_parameters / n_rows, 1e-9)[:, None] ** 2
    best = scores.argmin(axis=0)
    return weights + directions @ (gains[best].T * projections), n_parameters[best]


def _transform_lags(transform: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return kron(transform, identity) @ matrix."""
    return (transform @ matrix.reshape(len(transform), -1)).reshape(matrix.shape)
