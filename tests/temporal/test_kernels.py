"""The temporal kernels against dense float64 solves and NumPy references."""

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.special import softmax

from itcore.linalg.missing_cells import MissingCells
from itcore.temporal.constraints import Constraints
from itcore.temporal.filter import Filter
from itcore.temporal.gaps import create_gap_state, describe_gaps
from itcore.temporal.gate_training import GateTrainer
from itcore.temporal.gating import CONTEXT_ROWS, N_ESTIMATES, N_FEATURES, compute_gate_inputs, stack_estimates
from itcore.temporal.lagged import combine_lagged
from itcore.temporal.misfit import compute_misfits
from itcore.temporal.smoother import smooth
from itcore.temporal.spikes import create_spike_state, mask_spikes, scale_rows
from itcore.temporal.whitening import DAMPING
from itnet.runtime.temporal.autoregression import Autoregression, TemporalGroup, whiten_models
from itnet.runtime.temporal.segments import compute_positions, split_segments
from itnet.training.temporal.gate import split_parameters

NAN = np.nan


def draw_models(lags, n, rng):
    """Nested models with unrelated parameters, so that a row that uses the wrong one is noticed."""
    models = []
    for order in range(len(lags) + 1):
        coefficients = rng.normal(0, 0.25 / np.sqrt(n), (order, n, n))
        coefficients[:1] += 0.5 * np.eye(n)
        root = rng.normal(size=(n, 2 * n + 3))
        models.append(Autoregression(np.array(lags[:order], int), coefficients, rng.normal(size=n), root @ root.T / n))
    return models


def draw_rows(n_rows, n, rng):
    rows = rng.normal(size=(n_rows, n))
    rows[rng.random(rows.shape) < 0.25] = NAN
    rows[:2, 0] = rows[-3:, -1] = rows[n_rows // 2 : n_rows // 2 + 5] = NAN
    return rows


def interpolate(rows):
    steps = np.arange(len(rows))
    known = [~np.isnan(column) for column in rows.T]
    return np.column_stack([np.interp(steps, steps[k], x[k]) if k.any() else 0 * steps for x, k in zip(rows.T, known)])


def solve_densely(models, rows, prior_mean):
    """Return the posterior mean of all cells and the covariance of the missing ones."""
    (n_rows, n), is_missing = rows.shape, np.isnan(rows).ravel()
    operator, intercepts, precision = np.eye(rows.size), np.zeros(rows.shape), np.zeros((rows.size, rows.size))
    for row in range(n_rows):
        model, own = [model for model in models if model.max_lag <= row][-1], slice(row * n, row * n + n)
        intercepts[row], precision[own, own] = model.intercept, model.precision
        for lag, coefficients in zip(model.lags, model.coefficients):
            operator[own, (row - lag) * n : (row - lag + 1) * n] = -coefficients
    values, jacobian = np.where(np.isnan(rows), prior_mean, rows).astype(float).ravel(), operator[:, is_missing]
    covariance = np.linalg.inv(jacobian.T @ precision @ jacobian + DAMPING * np.eye(is_missing.sum()))
    values[is_missing] -= covariance @ jacobian.T @ precision @ (operator @ values - intercepts.ravel())
    return values.reshape(rows.shape), covariance


def expand_cells(rows, results):
    """Return `rows` filled with the estimates, and a matrix of the variances."""
    estimates, variances = rows.copy(), np.zeros_like(rows)
    estimates[np.isnan(rows)], variances[np.isnan(rows)] = results
    return estimates, variances


def run_smoother(models, rows, segments=None, **options):
    missing, results = MissingCells(np.isnan(rows)), np.empty((2, np.isnan(rows).sum()))
    segments = np.array([[0, len(rows), 0, len(rows)]] if segments is None else segments, np.intp)
    n_iterations = smooth(whiten_models(models), rows, missing, segments, *results, **options)
    return *expand_cells(rows, results), n_iterations


def run_filter(models, rows):
    return expand_cells(rows, Filter(whiten_models(models)).push(rows, np.ones(len(rows), bool)))[0]


@pytest.mark.parametrize("n", [1, 3, 17])
@pytest.mark.parametrize("lags", [[], [1], [1, 2, 3], [2, 3], [1, 2, 3, 4, 7, 8, 9], [5, 60]])
def test_smoother_equals_dense_solve(lags, n):
    rng = np.random.default_rng(n)
    models, rows = draw_models(lags, n, rng), draw_rows(40, n, rng)
    estimates, variances, n_iterations = run_smoother(models, rows, tolerance=1e-4)
    expected, covariance = solve_densely(models, rows, interpolate(rows))
    np.testing.assert_allclose(estimates, expected, atol=2e-3)
    if max(lags, default=0) <= 3:  # the preconditioner is exact
        np.testing.assert_allclose(estimates, expected, atol=1e-9)
        np.testing.assert_allclose(variances[np.isnan(rows)], covariance.diagonal(), rtol=1e-3)
    assert n_iterations < 40


def test_noise_gives_posterior_samples():
    rng = np.random.default_rng(0)
    models, rows, n_samples = draw_models([1, 6], 2, rng), draw_rows(12, 2, rng), 4000
    tiled, starts = np.tile(rows, (n_samples, 1)), 12 * np.arange(n_samples)
    noise = rng.standard_normal(tiled.shape, np.float32)
    samples = run_smoother(models, tiled, np.column_stack([starts, starts + 12] * 2), noise=noise)[0]
    samples = samples.reshape(n_samples, 12, 2)[:, np.isnan(rows)]
    mean, covariance = solve_densely(models, rows, interpolate(rows))
    std = np.sqrt(covariance.diagonal())
    assert (np.abs(samples.mean(axis=0) - mean[np.isnan(rows)]) < 0.08 * std).all()
    assert (np.abs(np.cov(samples.T) - covariance) < 0.1 * np.outer(std, std)).all()


def test_segments_and_threads_do_not_change_the_result():
    rng = np.random.default_rng(0)
    models, rows = draw_models([1, 2, 11], 5, rng), draw_rows(13_000, 5, rng)
    is_contiguous, group = np.arange(len(rows)) != 9000, TemporalGroup(np.arange(5), tuple(models))
    missing = MissingCells(np.isnan(rows))
    assert len(split_segments(missing, is_contiguous, 11)) == 4
    serial, parallel = (group.smooth_cells(rows, missing, is_contiguous, n_threads)[0] for n_threads in (1, 3))
    np.testing.assert_array_equal(serial, parallel)
    expected = np.vstack([run_smoother(models, part, tolerance=1e-4)[0] for part in (rows[:9000], rows[9000:])])
    np.testing.assert_allclose(serial, expected[missing.mask], atol=0.05)


def test_segments_are_shorter_where_more_is_missing():
    segments = split_segments(MissingCells(np.ones((2000, 64), bool)), np.ones(2000, bool), 3)
    assert np.array_equal(segments[1:, 2], segments[:-1, 3]) and segments[-1, 3] == 2000
    assert (segments[:, 1] - segments[:, 0]).max() < 1000


@pytest.mark.parametrize("n", [1, 5])
@pytest.mark.parametrize("lags", [[], [1], [1, 2, 3]])
def test_filter_equals_dense_solve_of_each_prefix(lags, n):
    rng = np.random.default_rng(n)
    models, rows = draw_models(lags, n, rng), draw_rows(20, n, rng)
    kernel, parts = Filter(whiten_models(models)), (slice(0, 7), slice(7, 8), slice(8, 20))
    kernel.push(rows[::-1].copy(), np.ones(20, bool))  # an earlier series, to be forgotten
    results = np.hstack([kernel.push(rows[part], (np.arange(20) > 0)[part]) for part in parts])
    estimates, variances = expand_cells(rows, results)
    last_readings = np.zeros((21, n))
    for row, is_missing in enumerate(np.isnan(rows)):
        last_readings[row] = np.where(is_missing, last_readings[row - 1], rows[row])
        if is_missing.any():
            expected, covariance = solve_densely(models, rows[: row + 1], last_readings[: row + 1])
            np.testing.assert_allclose(estimates[row], expected[-1], atol=1e-10)
            np.testing.assert_allclose(
                variances[row, is_missing], covariance.diagonal()[-is_missing.sum() :], rtol=1e-3
            )


def test_filter_uses_long_lags():
    rng = np.random.default_rng(0)
    models, rows = draw_models([1, 9], 3, rng), rng.normal(size=(30, 3))
    rows[-2:, 1] = NAN
    estimates = run_filter(models, rows)
    np.testing.assert_allclose(estimates[-1], solve_densely(models, rows, interpolate(rows))[0][-1], atol=1e-3)


def test_unstable_model_stays_bounded():
    static = Autoregression(np.array([], int), np.zeros((0, 1, 1)), np.zeros(1), np.eye(1))
    models = [static, Autoregression(np.array([1]), np.full((1, 1, 1), 1.05), np.zeros(1), 100 * np.eye(1))]
    rows = np.array([1] + [NAN] * 2000)[:, None]
    filtered = run_filter(models, rows)
    assert np.abs(run_smoother(models, rows)[0]).max() < 20 and np.abs(filtered).max() < 20


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scale_rows_masks_sentinels(dtype):
    values, centre, scale = np.array([[3, -999, -999], [NAN, 1e30, 0]], dtype), np.ones(3), np.array([2.0, 2.0, 500.0])
    np.testing.assert_allclose(scale_rows(np.asfortranarray(values), centre, scale), [[1, NAN, -2], [NAN, NAN, -0.002]])
    with pytest.raises(OverflowError):
        scale_rows(np.full((1, 3), np.inf, dtype), centre, scale)


@pytest.mark.parametrize(("causal", "masked_rows"), [(False, [2, 9]), (True, [2, 5, 9, 13])])
def test_mask_spikes_keeps_steps(causal, masked_rows):
    rows = np.array([0, 0, 9, 0, 0, 9, 9, 9, NAN, 0, 9, 0, 0, 9])[:, None]
    is_contiguous = np.arange(len(rows)) != 11
    masked = rows.copy()
    assert mask_spikes(masked, is_contiguous, np.ones(1), create_spike_state(1), causal) == len(masked_rows)
    assert np.flatnonzero(np.isnan(masked) & ~np.isnan(rows)).tolist() == masked_rows


def test_combine_lagged_stays_inside_the_series():
    rows, positions = np.arange(12, dtype=float).reshape(6, 2), np.array([2, 3, 0, 1])
    sums = combine_lagged(rows, positions, np.array([0, 1]), np.array([2, 0]), np.array([1.0, 100.0]))
    np.testing.assert_array_equal(sums, rows[[0, 1, 4, 4], 0] + 100 * rows[2:, 1])


def describe_cells(rows, is_contiguous, temporal, row_estimates, causal=False, times=None):
    n, missing = rows.shape[1], MissingCells(np.isnan(rows))
    ones = np.ones(len(missing.cells))
    results = np.array([temporal[missing.mask], ones, ones]), np.array([row_estimates[missing.mask], ones])
    ranges = np.array([[-50.0] * n, [50] * n])
    return describe_gaps(rows, missing, is_contiguous, times, *results, ranges, create_gap_state(n), causal)


@pytest.mark.parametrize("n", [1, 19])
def test_base_estimates_equal_reference(n):
    rng = np.random.default_rng(0)
    rows, is_contiguous = draw_rows(60, n, rng), np.arange(60) % 30 > 0
    temporal, row_estimates = rng.standard_normal((2, 60, n))
    cell_rows, sensors, fields = describe_cells(rows, is_contiguous, temporal, row_estimates)
    np.testing.assert_array_equal([cell_rows, sensors], np.isnan(rows).nonzero())
    positions, estimates = compute_positions(is_contiguous), compute_gate_inputs(fields, len(sensors))[0]
    for row, sensor, actual in zip(cell_rows, sensors, estimates):
        known = [k for k in row - positions[row] + np.arange(30) if not np.isnan(rows[k, sensor])]
        before, after = [k for k in known if k < row][-1:], [k for k in known if k > row][:1]
        ends, offsets = (
            before + after,
            (temporal - row_estimates)[[k + 1 for k in before] + [k - 1 for k in after], sensor],
        )
        expected = [
            temporal[row, sensor],
            row_estimates[row, sensor],
            row_estimates[row, sensor] + np.interp(row, ends, offsets),
            np.interp(row, ends, rows[ends, sensor]),
            rows[min(ends, key=lambda k: abs(k - row)), sensor],
        ]
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_uneven_times_give_interpolation_in_time():
    rng = np.random.default_rng(0)
    rows, times = draw_rows(60, 1, rng), rng.uniform(1, 5, 60).cumsum()
    cell_rows, _, fields = describe_cells(rows, np.arange(60) > 0, *np.zeros((2, 60, 1)), times=times)
    is_observed = ~np.isnan(rows[:, 0])
    expected = np.interp(times[cell_rows], times[is_observed], rows[is_observed, 0])
    np.testing.assert_allclose(compute_gate_inputs(fields, len(cell_rows))[0][:, 3], expected, atol=1e-5)


@pytest.mark.parametrize("radius", [0, 2])
def test_misfits_equal_reference(radius):
    rng = np.random.default_rng(0)
    models, rows, series = draw_models([1], 5, rng), draw_rows(40, 5, rng), np.arange(40) // 15
    missing = MissingCells(np.isnan(rows))
    estimates, actual = rng.normal(size=(2, len(missing.cells)))
    compute_misfits(whiten_models(models), rows, missing, np.arange(40) % 15 > 0, estimates, radius, actual)
    residuals = expand_cells(rows, (estimates, 0))[0] - models[0].intercept
    distances = np.vecdot(residuals @ models[0].precision, residuals) / 5
    is_near = (np.abs(np.arange(40) - np.arange(40)[:, None]) <= radius) & (series == series[:, None])
    np.testing.assert_allclose(actual, (is_near @ distances / is_near.sum(axis=1))[missing.cells // 5])


@pytest.mark.parametrize(
    ("options", "ends", "expected"),
    [
        ({"inferred": (0, 2)}, (1, 2), [0, 1.4, 0.6, 2]),
        ({"inferred": (0, 2)}, (1, 3), [0, 1.4, 0.6, 9]),
        ({"stated": (0, 2)}, (1, 3), [0, 1.4, 0.6, 2]),
        ({"levels": {0: np.arange(3.0)}}, (1, 2), [-3, 1, 1, 9]),
        ({"levels": {0: np.arange(3.0)}}, (1, 2.5), [-3, 1.4, 0.6, 9]),
        ({"counters": [0]}, (1, 2), [1, 1.4, 1.4, 2]),
        ({"counters": [0]}, (2, 1), [-3, 1.4, 0.6, 9]),
    ],
)
def test_readings_override_inferred_constraints(options, ends, expected):
    filled = np.array([ends[0], *[NAN] * 4, ends[1]])[:, None]
    cells = describe_cells(filled / 2, np.arange(6) > 0, *np.zeros((2, 6, 1)))
    bounds = [*options.get(name, (-np.inf, np.inf)) for name in ("inferred", "stated")]
    constraints = Constraints(
        np.array([0.0, 2, *bounds])[:, None], options.get("levels", {}), options.get("counters", [])
    )
    std = np.zeros_like(filled)
    constraints.write_estimates(filled, std, 0, *cells, np.array([[-3, 1.4, 0.6, 9], [1] * 4]) / 2)
    np.testing.assert_allclose([filled[:, 0], std[:, 0]], [[ends[0], *expected, ends[1]], [0, 1, 1, 1, 1, 0]])


def test_distant_readings_fade_and_estimates_stay_in_range():
    rows = np.array([7] + [NAN] * CONTEXT_ROWS + [3])[:, None]
    fields = describe_cells(rows, np.ones(len(rows), bool), np.full_like(rows, 1e4), np.zeros_like(rows), True)[2]
    estimates = compute_gate_inputs(fields, CONTEXT_ROWS)[0]
    np.testing.assert_allclose(estimates[[0, -1]][:, [0, 3, 4]], [[51, 7, 7], [51, 51, 51]], atol=1e-3)


def test_stacking_equals_reference():
    rng = np.random.default_rng(0)
    rows, n_hidden = draw_rows(200, 5, rng), 7
    _, sensors, fields = describe_cells(rows, np.ones(200, bool), *rng.standard_normal((2, 200, 5)))
    shapes = (n_hidden, N_FEATURES), (N_ESTIMATES + 1, n_hidden), (5, n_hidden + N_ESTIMATES + 1)
    hidden_weights, output_weights, biases = (0.3 * rng.standard_normal(shape) for shape in shapes)
    feature_range = np.array([[-3.0], [2]]).repeat(N_FEATURES, axis=1)
    actual = stack_estimates(fields, sensors, feature_range, hidden_weights, output_weights, biases)
    estimates, features = compute_gate_inputs(fields, len(sensors))
    hidden = np.maximum(features.clip(-3, 2).astype(float) @ hidden_weights.T + biases[sensors, :n_hidden], 0)
    outputs = np.exp(hidden @ output_weights.T + biases[sensors, n_hidden:])
    expected = np.average(estimates, 1, outputs[:, :-1]), outputs[:, -1]
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match="sensors holds 4"):
        stack_estimates(fields, sensors, feature_range, hidden_weights, output_weights, biases[:4])


def test_kernels_reject_inconsistent_shapes():
    rng = np.random.default_rng(0)
    models, rows = draw_models([1], 2, rng), draw_rows(10, 2, rng)
    with pytest.raises(ValueError, match="Each segment"):
        run_smoother(models, rows, [[0, 11, 0, 10]])
    with pytest.raises(ValueError, match="shape"):
        run_smoother(models, draw_rows(10, 3, rng))
    with pytest.raises(ValueError, match="shape"):
        Filter(whiten_models(models)).push(rows, np.ones(9, bool))
    with pytest.raises(ValueError, match="source 2"):
        combine_lagged(rows, np.arange(10), np.array([2]), np.array([0]), np.ones(1))


def test_gate_gradient_matches_finite_differences():
    rng, n_hidden, quantile, barrier = np.random.default_rng(0), 5, 0.9, 0.3
    table, sensors = rng.normal(size=(96, N_FEATURES + N_ESTIMATES + 2)).astype(np.float32), rng.integers(3, size=96)
    table[:, -2:] = rng.uniform(0.5, 2, (96, 2))
    trainer = GateTrainer(table, sensors, 3, n_hidden, quantile)
    trainer.parameters[:] = rng.normal(0, 0.3, len(trainer.parameters))
    start = trainer.parameters.astype(float)

    def compute_outputs(parameters):
        hidden_weights, output_weights, shared_biases, sensor_biases = split_parameters(parameters, n_hidden)
        biases = shared_biases + sensor_biases[sensors]
        hidden = np.maximum(table[:, :N_FEATURES] @ hidden_weights.T + biases[:, :n_hidden], 0)
        outputs = hidden @ output_weights.T + biases[:, n_hidden:]
        weights = softmax(outputs[:, :5], axis=1)
        return np.abs(np.vecdot(weights, table[:, N_FEATURES:-2])), weights, outputs[:, 5]

    log_errors = np.log(compute_outputs(start)[0] * table[:, -1])  # a constant target of the last output

    def compute_loss(parameters):
        errors, weights, log_quantiles = compute_outputs(parameters)
        pinball = np.maximum(quantile * (log_errors - log_quantiles), (quantile - 1) * (log_errors - log_quantiles))
        return np.sum(errors * table[:, -2] + pinball - barrier * np.log(weights).mean(axis=1))

    gradient = trainer.run_steps(rng.permutation(96)[None], np.array([0.01]), np.array([barrier]), 0)
    np.testing.assert_allclose(gradient, approx_fprime(start, compute_loss, 1e-7), atol=1e-3)
    np.testing.assert_allclose(trainer.parameters, start - 1e-3 * np.sign(gradient), atol=1e-5)
