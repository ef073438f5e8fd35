"""Lag selection and the fit of an autoregression, on processes whose parameters are known."""

import numpy as np
import pytest
from scipy.signal import lfilter

from itnet.training.temporal.autoregression import fit_autoregression, fit_nested_autoregressions
from itnet.training.temporal.lags import select_lags

COEFFICIENTS = np.array([[[0.6, 0.3, 0], [0, 0.9, 0], [-0.3, 0, 0.5]], [[0.2, 0, 0], [0, -0.2, 0], [0, 0.2, 0]]])
COVARIANCE = np.array([[0.2, 0.1, 0], [0.1, 0.3, 0], [0, 0, 0.1]])
N_ROWS = 4000
CONTIGUOUS = np.ones(N_ROWS, bool)


@pytest.fixture(scope="module")
def series():
    rows = np.random.default_rng(0).multivariate_normal([0.1, 0, 0], COVARIANCE, N_ROWS, method="cholesky")
    for row in range(2, N_ROWS):
        rows[row] += COEFFICIENTS[0] @ rows[row - 1] + COEFFICIENTS[1] @ rows[row - 2]
    return rows


def hide_cells(rows, fraction):
    return np.where(np.random.default_rng(1).random(rows.shape) < fraction, np.nan, rows)


def draw_drivers(n_sensors):
    return lfilter([0.3], [1, -0.95], np.random.default_rng(2).standard_normal((N_ROWS, n_sensors)), axis=0)


@pytest.mark.parametrize(("missing_fraction", "spike_fraction"), [(0, 0), (0.4, 0), (0.1, 0.02)])
def test_recovers_parameters(series, missing_fraction, spike_fraction):
    spikes = 300 * (np.random.default_rng(3).random(series.shape) < spike_fraction)
    model = fit_autoregression(hide_cells(series + spikes, missing_fraction), CONTIGUOUS, [1, 2])
    np.testing.assert_allclose(model.coefficients, COEFFICIENTS, atol=0.1)
    np.testing.assert_allclose(model.intercept, [0.1, 0, 0], atol=0.04)
    np.testing.assert_allclose(np.linalg.inv(model.precision), COVARIANCE, rtol=0.35, atol=0.02)


def test_rows_are_not_linked_across_holes(series):
    shuffled = np.random.default_rng(0).permutation(series.reshape(-1, 5, 3)).reshape(-1, 3)
    model = fit_autoregression(shuffled, np.arange(N_ROWS) % 5 > 0)
    assert model.lags.tolist() == [1, 2]
    np.testing.assert_allclose(model.coefficients, COEFFICIENTS, atol=0.1)


def test_column_order_does_not_matter(series):
    rows, order = hide_cells(series, 0.2), [2, 0, 1]
    model, permuted = fit_autoregression(rows, CONTIGUOUS), fit_autoregression(rows[:, order], CONTIGUOUS)
    np.testing.assert_array_equal(permuted.coefficients, model.coefficients[:, order][:, :, order])
    np.testing.assert_array_equal(permuted.precision, model.precision[order][:, order])


def test_first_nested_model_is_the_marginal_distribution(series):
    models = fit_nested_autoregressions(series, CONTIGUOUS)
    assert [model.lags.tolist() for model in models] == [[], [1], [1, 2], [1, 2, 3]]
    np.testing.assert_allclose(models[0].intercept, series.mean(axis=0), atol=0.05)
    np.testing.assert_allclose(np.linalg.inv(models[0].precision), np.cov(series.T), atol=0.15)


@pytest.mark.parametrize("missing_fraction", [0, 0.8])
@pytest.mark.parametrize(("period", "harmonic"), [(7, 0), (24, 0), (48, 2)])
def test_finds_the_period(period, harmonic, missing_fraction):
    phases = 2 * np.pi * np.arange(N_ROWS)[:, None] / period + np.arange(6)
    rows = 0.5 * draw_drivers(6) + np.sin(phases) + harmonic * np.sin(2 * phases)
    assert period in select_lags(hide_cells(rows / rows.std(axis=0), missing_fraction), CONTIGUOUS)


def test_finds_a_dead_time():
    rows = draw_drivers(4)
    rows[:, 3] = np.roll(rows[:, 0], 37) + 0.1 * rows[:, 3]
    assert 37 in fit_autoregression(hide_cells(rows, 0.05), CONTIGUOUS).lags


def test_learns_tight_relations_despite_long_gaps():
    rows = draw_drivers(1) + 0.02 * np.random.default_rng(0).standard_normal((N_ROWS, 6))
    masked = rows.copy()
    for sensor in range(6):
        masked[600 * sensor :][:400, sensor] = np.nan
    expected, actual = (fit_autoregression(part, CONTIGUOUS).precision.diagonal() for part in (rows, masked))
    np.testing.assert_allclose(actual, expected, rtol=0.4)
