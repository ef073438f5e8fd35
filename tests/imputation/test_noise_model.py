"""The statistics under the noise model, each against an independent reference."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

from itnet.training.imputation.stacking import calibrate_std_factors, compute_feature_quantiles, fit_weights
from itnet.training.linalg.covariance import compute_residual_variance, fit_gaussian, invert_covariance
from itnet.training.preprocessing.splits import assign_block_folds


def test_em_recovers_moments_of_data_missing_at_random():
    rng = np.random.default_rng(0)
    covariance = np.array([[1, 0.9, 0.2], [0.9, 1, 0.4], [0.2, 0.4, 1]])
    rows = rng.multivariate_normal(np.zeros(3), covariance, 20_000)
    rows[rows[:, 0] > 0.5, 1] = np.nan  # the observed values have a mean of -0.46
    rows[rng.random(20_000) < 0.3, 2] = np.nan
    moments = fit_gaussian(rows)
    assert_allclose(moments.mean, 0, atol=0.03)
    assert_allclose(moments.covariance, covariance, atol=0.05)


def test_moments_of_a_row_subset():
    rng = np.random.default_rng(0)
    rows, mask = rng.normal(2, 1, (50, 4)), rng.random(50) < 0.8
    moments = fit_gaussian(rows).exclude_rows(np.flatnonzero(~mask))
    assert_allclose(moments.mean, rows[mask].mean(axis=0))
    assert_allclose(moments.covariance, np.cov(rows[mask].T, bias=True))


def test_inverse_and_log_determinant_match_numpy():
    covariance, ridge = np.cov(np.random.default_rng(0).normal(size=(5, 30))), np.linspace(0, 1, 5)
    precision, log_determinant = invert_covariance(covariance, ridge)
    assert_allclose(precision @ (covariance + np.diag(ridge)), np.eye(5), atol=1e-5)
    assert log_determinant == pytest.approx(np.linalg.slogdet(precision)[1])


@pytest.mark.parametrize("n_rows", [15, 2000])
def test_residual_variance_estimates_the_test_error(n_rows):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(n_rows, 1)) + 0.1 * rng.normal(size=(n_rows, 40))
    assert 0.008 < np.median(compute_residual_variance(np.cov(rows.T, bias=True), n_rows)) < 0.02


def test_stacking_weights_match_a_general_solver():
    factors = np.random.default_rng(0).normal(size=(20, 4, 6)) + 1
    grams = factors @ factors.mT
    for gram, weights in zip(grams, fit_weights(grams, 4)[1].T):
        unit_sum = {"type": "eq", "fun": lambda w: w.sum() - 1}
        expected = minimize(
            lambda w, g: w @ g @ w, np.full(4, 0.25), (gram,), bounds=[(0, 1)] * 4, constraints=unit_sum
        )
        assert_allclose(weights, expected.x, atol=0.005)


def test_redundant_estimator_is_dropped():
    errors = np.random.default_rng(0).normal(size=(3, 5000))
    errors = np.array([errors[0], errors[0] + errors[1], errors[2]])
    assert fit_weights((errors @ errors.T)[None], 1)[0].tolist() == [0, 2]


def test_std_factors_correct_each_features_miscalibration():
    rng = np.random.default_rng(0)
    features = rng.integers(3, size=30_000)
    z_scores = np.abs(rng.normal(size=30_000)) * np.array([0.5, 1, 3])[features]
    assert_allclose(calibrate_std_factors(z_scores, features, 3), [0.5, 1, 3], rtol=0.04)
    assert_allclose(
        compute_feature_quantiles(z_scores, features, 3, 0.5)[2], np.median(z_scores[features == 2]), rtol=1e-3
    )


def test_folds_are_interleaved_blocks():
    assert assign_block_folds(24, 2).tolist() == ([0] * 4 + [1] * 4) * 3
