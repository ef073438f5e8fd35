"""The compiled detector and scan against dense algebra."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import least_squares
from scipy.signal import lfilter
from scipy.special import expit

from itcore.monitoring.detector import Diagnostic
from itcore.monitoring.manifold import Manifold, create_joint_precision
from itcore.monitoring.scan import SensorScan, Signature, smooth_residuals
from itnet.runtime.angles import NO_ANGLES
from itnet.runtime.monitoring.constants import Constants
from itnet.runtime.monitoring.model import MEASUREMENT, DetectorModel, RowModel, SensorProfiles, Settings
from itnet.runtime.monitoring.outputs import check_blocks, compute_diagnostics
from itnet.runtime.scaling import Scaling
from itnet.runtime.temporal.autoregression import Autoregression
from itnet.training.monitoring.calibration import create_initial_calibration


def create_precision(rng, n, std):
    root = rng.normal(size=(n, n)) / np.sqrt(n)
    return np.linalg.inv(std**2 * (root @ root.T + 0.5 * np.eye(n)))


def create_row_model(rng, n, n_latent=0, n_hidden=0, noise_std=1.0):
    return RowModel(
        input_weights=0.6 * rng.normal(size=(n_latent + 1, n_hidden)),
        output_weights=rng.normal(size=(n_hidden + n_latent + 1, n)),
        encoder=np.zeros((n + 1, n_latent)),
        codebook=rng.normal(size=(60 if n_latent else 0, n_latent)),
        precision=create_precision(rng, n, noise_std),
    )


def create_model(row_model, autoregression=None, threshold=1e30):
    """Return a model in unit scale that never adapts, and whose only rule is the static threshold."""
    n = len(row_model.precision)
    ones, unlimited = np.ones(n), np.full((2, n), [[-np.inf], [np.inf]])
    profiles = SensorProfiles(
        scaling=Scaling(0 * ones, ones),
        roles=(MEASUREMENT,) * n,
        angles=NO_ANGLES,
        angle_groups=np.zeros(0, int),
        usual_deviation=100 * ones,
        usual_range=unlimited,
        bounds=unlimited,
        rest_values=np.nan * unlimited,
        error_constant=np.nan * ones,
        resolution=ones,
        step_range=np.nan * unlimited,
        max_run_length=np.inf * ones,
        max_repeated_rows=10,
    )
    calibration = dataclasses.replace(
        create_initial_calibration(n), thresholds=np.full((3, n), float(threshold)), decay_exponent=ones
    )
    settings = Settings("confirmed", ones < 0, unlimited, min(n, 4), 99, autoregression is not None)
    autoregression = autoregression or Autoregression(np.zeros(0, int), np.zeros((0, n, n)), 0 * ones, np.eye(n))
    return DetectorModel(profiles, row_model, autoregression, calibration, settings)


def compute_conditional(residual, covariance, given, target):
    weights = np.linalg.solve(covariance[np.ix_(given, given)], covariance[given, target])
    return weights @ residual[given], covariance[target, target] - weights @ covariance[given, target]


def decode(row_model, latent):
    return (
        np.concatenate([expit(np.append(latent, 1) @ row_model.input_weights), latent, [1]]) @ row_model.output_weights
    )


@pytest.mark.parametrize("n", [2, 7, 8, 23, 50, 67])
def test_expected_values_are_the_gaussian_conditionals(n):
    rng = np.random.default_rng(n)
    row_model = create_row_model(rng, n)
    covariance, mean = np.linalg.inv(row_model.precision), row_model.output_weights[0]
    rows = rng.multivariate_normal(mean, 0.2 * covariance, 12)
    rows[rng.random(rows.shape) < np.linspace(0, 0.9, 12)[:, None]] = np.nan
    outputs = check_blocks(create_model(row_model).create_detector(), rows, None)
    for row, expected, std in zip(rows, outputs.values[0], outputs.measures[0]):
        observed = np.flatnonzero(row == row)
        moments = [compute_conditional(row - mean, covariance, observed[observed != j], j) for j in range(n)]
        assert_allclose([expected - mean, std**2], np.transpose(moments), atol=2e-5)


@pytest.mark.parametrize("n, n_lags, n_groups", [(3, 1, 1), (9, 2, 1), (53, 2, 1), (61, 2, 3), (40, 1, 30)])
def test_innovations_are_the_conditionals_of_the_forecast_error(n, n_lags, n_groups):
    rng = np.random.default_rng(n)
    coefficients, precision = 0.3 * rng.normal(size=(n_lags, n, n)) / np.sqrt(n), create_precision(rng, n, 1)
    groups = rng.integers(n_groups, size=n)
    coefficients, precision = coefficients * (groups[:, None] == groups), precision * (groups[:, None] == groups)
    autoregression = Autoregression(np.arange(1, n_lags + 1), coefficients, rng.normal(size=n), precision)
    rows = rng.normal(size=(10, n))
    rows[-1, 1] = np.nan
    detector = create_model(create_row_model(rng, n), autoregression).create_detector()
    diagnostics = compute_diagnostics(detector, rows, None, Diagnostic.INNOVATION_STD)[Diagnostic.INNOVATION :, :, :-1]
    for t in range(2, len(rows)):
        errors = rows[t] - autoregression.intercept - sum(A @ rows[t - 1 - lag] for lag, A in enumerate(coefficients))
        observed = np.flatnonzero(errors == errors)
        for j in observed:
            mean, variance = compute_conditional(errors, np.linalg.inv(precision), observed[observed != j], j)
            assert_allclose(diagnostics[:, t, j], [errors[j] - mean, np.sqrt(variance)], atol=1e-4)


@pytest.mark.parametrize("n, n_latent, n_hidden", [(12, 1, 3), (20, 3, 5), (44, 3, 16), (30, 5, 27)])
def test_gross_error_is_replaced_as_by_projecting_without_it(n, n_latent, n_hidden, monkeypatch):
    monkeypatch.setattr(Constants, "rare_deviation", np.inf)  # these rows are not standardized
    rng = np.random.default_rng(n_hidden)
    row_model = create_row_model(rng, n, n_latent, n_hidden, noise_std=0.01)
    covariance = np.linalg.inv(row_model.precision)
    for _ in range(5):
        latent, (faulty, missing) = rng.normal(size=n_latent), rng.choice(n, 2, replace=False)
        row = rng.multivariate_normal(decode(row_model, latent), 0.2 * covariance)
        row[faulty], row[missing] = row[faulty] + 30, np.nan
        healthy = np.setdiff1d(np.arange(n), [faulty, missing])
        whitening = np.linalg.inv(np.linalg.cholesky(covariance[np.ix_(healthy, healthy)]))
        solution = least_squares(lambda x: np.append(whitening @ (row - decode(row_model, x))[healthy], x), latent)  # noqa: B023
        projection = decode(row_model, solution.x)
        outputs = check_blocks(create_model(row_model, threshold=5).create_detector(), row[None], None)
        assert set(np.flatnonzero(outputs.flags[0, :-1])) == {faulty, missing}
        for j in (faulty, missing):
            estimate = projection[j] + compute_conditional(row - projection, covariance, healthy, j)[0]
            assert outputs.values[1, 0, j] == pytest.approx(estimate, abs=0.003)


def test_healthy_sensor_that_is_excluded_first_is_included_again():
    # Of three precise sensors, two have the same error and outvote the third, until the six coarse ones count.
    precision = np.linalg.inv(1 + np.diag([0.01] * 3 + [0.12] * 6))
    row_model = dataclasses.replace(
        create_row_model(np.random.default_rng(0), 9), precision=precision, output_weights=np.zeros((1, 9))
    )
    row = np.array([[0.0, 3, 3, 0, 0, 0, 0, 0, 0]])
    assert np.argmax((row @ precision) ** 2 / precision.diagonal()) == 0
    flags = check_blocks(create_model(row_model, threshold=4).create_detector(), row, None).flags
    assert np.flatnonzero(flags[0, :-1]).tolist() == [1, 2]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("signature", [Signature.SPIKE, Signature.OFFSET, Signature.RAMP, Signature.NOISE])
def test_scan_recovers_each_signature(signature, seed):
    rng, length, persistence = np.random.default_rng(seed), 2 if signature == Signature.SPIKE else 80, 0.8
    errors = np.zeros(600)
    errors[200 : 200 + length] = 30 * {
        Signature.RAMP: np.arange(1, length + 1) / length,
        Signature.NOISE: rng.normal(size=length),
    }.get(signature, 1)
    residuals = lfilter([1], [1, -persistence], rng.normal(size=600)) + errors
    static_std = np.full(600, (1 - persistence**2) ** -0.5)
    series = np.array([residuals, static_std, lfilter([1, -persistence], [1], residuals), np.ones(600)], np.float32)
    candidates = SensorScan(series, persistence, 0, 0.5, vars(Constants)).find_candidates(7)
    best = np.sort(candidates, order="score")[-1]
    assert best["signature"] == signature and best["size"] == pytest.approx(30, rel=0.2)
    assert (
        abs(best["start"] - 200) <= (12 if signature == Signature.RAMP else 1) and abs(best["stop"] - 200 - length) <= 1
    )


def test_smoother_is_the_gaussian_posterior_mean():
    rng = np.random.default_rng(0)
    observed, noise_variance = rng.normal(size=30), rng.uniform(0, 2, 30)
    observed[[0, 7, 8, 29]] = np.nan
    prior, rows = 0.9 ** np.abs(np.subtract.outer(range(30), range(30))), np.flatnonzero(observed == observed)
    expected = prior[:, rows] @ np.linalg.solve((prior + np.diag(noise_variance))[np.ix_(rows, rows)], observed[rows])
    assert_allclose(smooth_residuals(observed, noise_variance, 0.9), expected, atol=1e-6)


def test_wrong_shapes_are_refused():
    row_model = create_row_model(np.random.default_rng(0), 6, 2, 3)
    joint = create_joint_precision(row_model.precision, row_model.output_weights)
    arrays = [row_model.input_weights, row_model.output_weights, row_model.encoder, row_model.codebook]
    for index, array in enumerate(arrays):
        with pytest.raises(ValueError):
            Manifold(joint, *arrays[:index], array[:, 1:], *arrays[index + 1 :])
    with pytest.raises(ValueError, match="n_sensors=6"):
        check_blocks(create_model(row_model).create_detector(), np.zeros((1, 5)), None)


def test_estimate_tends_to_the_previous_reading_in_a_row_that_no_model_explains():
    rng = np.random.default_rng(0)
    autoregression = Autoregression(np.array([1]), 0.9 * np.eye(6)[None], np.zeros(6), create_precision(rng, 6, 0.3))
    model = create_model(create_row_model(rng, 6), autoregression)
    calibration = dataclasses.replace(model.calibration, usual_distances=np.ones(2))
    rows = rng.normal(size=(2, 6)) * [[1], [300]]
    rows[1, 2] = np.nan
    outputs = check_blocks(dataclasses.replace(model, calibration=calibration).create_detector(), rows, None)
    assert outputs.values[1, 1, 2] == pytest.approx(rows[0, 2], abs=1e-3)
