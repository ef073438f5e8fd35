"""Uncertainty, validation, sensitivity, calibration, new runs and weights, against known answers."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from scipy.signal import lfilter

import itnet
from itnet import Surrogate
from itnet.training.surrogate import sampler

TIMES = np.linspace(0, 1, 30)
FAST_OPTIONS = {"n_hidden": 7, "max_iter": 2}


def simulate_oscillation(X):
    return np.exp(-X[:, :1] * TIMES) * np.cos((3 + 6 * X[:, 1:2]) * TIMES + X[:, 2:])


RNG = np.random.default_rng(0)
X, X_NEW = RNG.random((60, 3)), RNG.random((300, 3))
Y, Y_NEW = simulate_oscillation(X), simulate_oscillation(X_NEW)


@pytest.fixture(scope="module")
def model():
    return Surrogate().fit(X, Y)


@pytest.fixture(scope="module")
def linear_model():
    return Surrogate().fit(X, X @ [[1, 1], [2, -1], [0, 0]] - 1)


def test_intervals_cover_new_runs_and_grow_away_from_the_runs(model, tmp_path):
    predicted, std = model.predict(X_NEW, return_std=True)
    assert 0.88 < np.mean(np.abs(predicted - Y_NEW) < 1.96 * std) < 0.995
    near, far = (model.predict(rows, return_std=True)[1].mean() for rows in (X, X + 1))
    assert 3 * near < std.mean() < far / 20
    model.save(tmp_path / "model")
    np.testing.assert_allclose(itnet.runtime.load(tmp_path / "model").predict(X_NEW, return_std=True)[1], std, 1e-4)


def test_intervals_include_truncation_error():
    predicted, std = Surrogate(**FAST_OPTIONS, n_components=2).fit(X, Y).predict(X_NEW, return_std=True)
    assert 0.88 < np.mean(np.abs(predicted - Y_NEW) < 1.96 * std) < 0.995


def test_samples_match_the_std_and_are_correlated_across_rows(model):
    rows = np.vstack([X_NEW[:2], X_NEW[0] + 1e-3])
    samples, (predicted, std) = model.sample_y(rows, 2000), model.predict(rows, return_std=True)
    assert samples.shape == (3, 30, 2000)
    np.testing.assert_allclose(samples.std(axis=2), std, rtol=0.1)
    assert (np.abs(samples.mean(axis=2) - predicted) < 0.1 * std).all()
    assert np.corrcoef(samples[0, 20], samples[2, 20])[0, 1] > 0.8


def test_repeated_and_remote_rows_can_be_sampled(linear_model):
    """A process with long length scales and no noise has a posterior covariance that is singular up to round-off."""
    rows = np.vstack([X, X_NEW, X_NEW, 30 * X_NEW])
    assert np.isfinite(linear_model.sample_y(rows)).all()


def test_samples_have_the_covariance_of_the_outputs_noise():
    noise = np.random.default_rng(1).normal(0, 0.1, (len(X_NEW), 2)) @ [[1, -1, 0], [0, 0, 2]]
    samples = Surrogate(**FAST_OPTIONS).fit(X_NEW, X_NEW - 0.5 + noise).sample_y([[0.5] * 3], 2000)[0]
    np.testing.assert_allclose(np.corrcoef(samples), [[1, -1, 0], [-1, 1, 0], [0, 0, 1]], atol=0.2)
    np.testing.assert_allclose(samples.std(axis=1), [0.1, 0.1, 0.2], rtol=0.25)


def test_validation_estimates_the_error_of_new_runs(model):
    validation = model.validation_
    assert 0.4 < validation.rmse / model.errors(X_NEW, Y_NEW).data < 2.5
    np.testing.assert_array_equal(validation.observed, Y[validation.runs])
    errors = validation.predicted - validation.observed
    np.testing.assert_allclose(validation.output_rmse, np.sqrt((errors**2).mean(axis=0)))
    assert validation.worst_runs[0] == (errors**2).sum(axis=1).argmax()


@pytest.mark.parametrize("n_steps", [6, 70])
def test_groups_are_held_out_whole(n_steps):
    """Each run has an offset that no input explains, but that its other rows reveal."""
    runs, offsets = np.repeat(np.arange(30), n_steps), np.random.default_rng(1).normal(size=30)
    inputs = np.c_[X[runs], np.tile(np.linspace(0, 1, n_steps), 30)]
    surrogate = Surrogate(15, max_iter=2, gaussian_process=n_steps < 10)
    validation = surrogate.fit(inputs, offsets[runs] + inputs[:, 3], groups=runs).validation_
    assert validation.rmse > 0.3
    assert set(np.bincount(runs[validation.runs]).tolist()) <= {0, n_steps}


def test_partial_fit_extends_the_groups_that_it_names():
    runs, offsets = np.tile(np.arange(20), 4), np.random.default_rng(1).normal(size=20)
    inputs = np.c_[X[runs], np.repeat(np.linspace(0, 1, 4), 20)]
    outputs, surrogate = offsets[runs] + inputs[:, 3], Surrogate(**FAST_OPTIONS)
    for rows in np.split(np.arange(80), [12, 50]):
        surrogate.partial_fit(inputs[rows], outputs[rows], groups=runs[rows])
    refitted = Surrogate(**FAST_OPTIONS).fit(inputs, outputs, groups=runs)
    assert surrogate.validation_.rmse == refitted.validation_.rmse > 0.3
    assert len(surrogate.partial_fit(X_NEW[:2, [0, 1, 2, 2]], [0, 1]).validation_.runs) == 82


@pytest.mark.parametrize("failed_group", range(3))
def test_a_group_whose_runs_all_failed_is_not_a_fold(failed_group):
    groups = np.arange(len(X)) % 3
    fitted = Surrogate().fit(X, np.where(groups[:, None] == failed_group, np.nan, Y), groups=groups)
    assert fitted.errors(X_NEW, Y_NEW).data < 0.2 * Y_NEW.std()


def test_repeated_failures_do_not_form_groups():
    rows = np.arange(40) % 8
    assert np.isfinite(Surrogate().fit(X[rows], np.where(rows[:, None] > 1, np.nan, Y[:40])).predict(X_NEW)).all()


def test_a_large_set_with_few_groups_learns_a_remote_held_out_group():
    def fit_runs(positions):
        inputs = np.c_[positions[runs], np.tile(np.linspace(0, 1, 50), 42)]
        outputs = np.sin(3 * inputs[:, 0] + 2 * inputs[:, 1]) + inputs[:, 0] ** 2
        return (
            Surrogate((15, 15), max_iter=10, gaussian_process=False).fit(inputs, outputs, groups=runs),
            inputs,
            outputs,
        )

    runs, positions = np.repeat(np.arange(42), 50), np.linspace(0, 1, 42)
    remote = runs[fit_runs(positions)[0].validation_.runs[0]]
    positions[remote] = 1.8
    surrogate, inputs, outputs = fit_runs(positions)
    assert runs[surrogate.validation_.worst_runs[0]] == remote
    assert surrogate.errors(inputs, outputs).data < 0.02 < surrogate.validation_.rmse


def test_a_model_without_processes_holds_no_inputs_and_has_intervals():
    fitted = Surrogate(**FAST_OPTIONS, gaussian_process=False).fit(X, Y)
    frozen, (predicted, std) = fitted.model_, fitted.predict(X_NEW, return_std=True)
    assert frozen.runs is frozen.domain is None
    assert not (frozen.error_model.points.size or frozen.error_model.residual_points.any())
    assert np.mean(np.abs(predicted - Y_NEW) < 1.96 * std) > 0.88


def count_stored_values(data, values):
    return sum(value.tobytes() in data for value in values.ravel())


@pytest.mark.parametrize("keep_runs", ["auto", False, True])
def test_the_runs_are_serialized_only_on_request(model, keep_runs, tmp_path):
    surrogate = copy.copy(model).set_params(keep_runs=keep_runs)
    surrogate.save(tmp_path / "model")
    values = np.r_[X[(X.min(axis=0) < X) & (X.max(axis=0) > X)], Y[:10].ravel()]  # the inputs' ranges are stored
    for data in ((tmp_path / "model").read_bytes(), pickle.dumps(surrogate)):
        assert count_stored_values(data, values) == (len(values) if keep_runs is True else 0)
        assert not count_stored_values(data, model.validation_.predicted[:5]) or keep_runs is True
    assert not count_stored_values(pickle.dumps(surrogate.model_), values)
    for restored in (itnet.load(tmp_path / "model"), pickle.loads(pickle.dumps(surrogate))):
        np.testing.assert_array_equal(restored.predict(X_NEW, return_std=True), model.predict(X_NEW, return_std=True))
        assert restored.validation_.to_dict() == model.validation_.to_dict()
        assert restored.validation_.observed.size == (Y.size if keep_runs is True else 0)
        if keep_runs is not True:
            with pytest.raises(ValueError, match="call fit on all runs"):
                restored.partial_fit(X_NEW, Y_NEW)


def test_sobol_indices_of_a_linear_function(linear_model):
    indices = linear_model.compute_sobol_indices({0: stats.norm(0.5, 0.1), 1: (0.2, 0.8)})
    variances = np.array([[1, 4, 0], [1, 1, 0]]) * [0.01, 0.03, 0]
    for order in (indices.first_order, indices.total_order):
        np.testing.assert_allclose(order, variances / variances.sum(axis=1, keepdims=True), atol=0.005)
    expected = variances.sum(axis=0) / variances.sum()
    np.testing.assert_allclose(indices.aggregated_first_order, expected, atol=0.005)
    low, high = indices.aggregated_total_order_interval.T
    assert ((low - 1e-3 <= expected) & (expected <= high + 1e-3) & (high - low < 0.02)).all()


def test_sobol_indices_separate_an_interaction():
    indices = Surrogate().fit(X - 0.5, (X[:, 0] - 0.5) * (X[:, 1] - 0.5)).compute_sobol_indices()
    np.testing.assert_allclose([indices.first_order, indices.total_order], [[0, 0, 0], [1, 1, 0]], atol=0.02)


def test_the_posterior_of_a_linear_function_is_gaussian(linear_model):
    matrix, expected = np.array([[1, 1], [2, -1]]), np.array([0.4, 0.6])
    repeats = np.tile(expected @ matrix - 1, (4, 1))
    posterior = linear_model.calibrate_inputs(repeats, noise_std=0.1, priors={2: 0.5}, n_samples=4000)
    assert posterior.converged
    assert (posterior.samples[:, 2] == 0.5).all()
    np.testing.assert_allclose(posterior.samples[:, :2].mean(axis=0), expected, atol=0.005)
    np.testing.assert_allclose(posterior.best_inputs[:2], expected, atol=0.01)
    np.testing.assert_allclose(np.cov(posterior.samples[:, :2].T), np.linalg.inv(matrix @ matrix.T) / 400, atol=2e-4)
    with pytest.warns(UserWarning, match="no inputs explain"):
        linear_model.calibrate_inputs([9, np.nan], noise_std=0.5, n_samples=100)


def test_the_posterior_allows_for_the_surrogates_error(model):
    """The noise is far below the surrogate's error, so a posterior that ignored that error would miss."""
    n_covered = 0
    for expected, observed in zip(X_NEW[:8], Y_NEW):
        low, high = np.quantile(model.calibrate_inputs(observed, 1e-6, n_samples=200).samples, [0.025, 0.975], axis=0)
        n_covered += np.count_nonzero((low < expected) & (expected < high))
        assert (high - low < 0.3).all()
    assert n_covered >= 18


def test_the_sampler_weights_separate_modes():
    def compute_log_likelihood(points):
        return np.logaddexp(*(np.log(w) - ((points - c) ** 2).sum(axis=1) / 0.02 for w, c in ((1, -1), (3, 1))))

    rng = np.random.default_rng(0)
    population = sampler.temper_population(compute_log_likelihood, rng.normal(size=(256, 2)), rng)
    chains = sampler.run_chains(compute_log_likelihood, population, 2000, rng)
    assert np.mean(chains.states.points[..., 0] > 0) == pytest.approx(0.75, abs=0.05)


def test_diagnostics_of_autoregressive_chains():
    chains = lfilter([1], [1, -0.8], np.random.default_rng(0).normal(size=(2000, 16, 2)), axis=0)
    chains[:, :8, 1] += 3
    r_hat, effective_size = sampler.compute_diagnostics(chains)
    assert r_hat[0] < 1.01 < 1.2 < r_hat[1]
    assert effective_size[0] == pytest.approx(2000 * 16 * 0.2 / 1.8, rel=0.15)


def test_suggested_runs_beat_random_runs_after_a_copy_or_a_reload(model, tmp_path):
    copy.copy(model).set_params(keep_runs=True).save(tmp_path / "model")
    suggested, random = model.suggest_runs(25, {0: (0, 1), 1: (0, 1), 2: (0, 1)}), RNG.random((25, 3))
    copies = copy.deepcopy(model), itnet.load(tmp_path / "model")
    updated = [earlier.partial_fit(new, simulate_oscillation(new)) for earlier, new in zip(copies, (suggested, random))]
    assert updated[0].errors(X_NEW, Y_NEW).data < updated[1].errors(X_NEW, Y_NEW).data
    refitted = Surrogate().fit(np.r_[X, random], np.r_[Y, simulate_oscillation(random)])
    np.testing.assert_array_equal(updated[1].predict(X_NEW), refitted.predict(X_NEW))


@pytest.mark.parametrize("options", [{"solver": "lbfgs", "n_hidden": (), "max_iter": 50}, {"max_iter": 3}])
def test_sample_weight_gives_the_weighted_mean_of_conflicting_runs(options):
    outputs = np.r_[X[:, 0] + 0.1, X[:, 0] - 0.1]
    fitted = Surrogate(**{"n_hidden": 7, **options}).fit(np.r_[X, X], outputs, np.repeat([9, 1], len(X)))
    assert np.mean(fitted.predict(X_NEW) - X_NEW[:, 0]) == pytest.approx(0.08, abs=0.015)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("calibrate_inputs", (Y[0, :5], 0.1), "expected 30 values"),
        ("calibrate_inputs", (Y[0], -1), "noise_std must"),
        ("calibrate_inputs", (Y[0] * np.nan, 1), "at least one value"),
        ("compute_sobol_indices", ({0: (1, 0)},), "distributions for column 0"),
        ("compute_sobol_indices", ({0: 0, 1: 0, 2: 0},), "no input free"),
        ("suggest_runs", (0,), "n_runs"),
        ("sample_y", (np.zeros((3000, 3)),), "limits of one call"),
    ],
)
def test_invalid_arguments(model, method, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(model, method)(*arguments)


def test_a_format_1_model_names_what_it_lacks():
    loaded = itnet.load(Path(__file__).parents[1] / "format-1" / "gaussian_process_surrogate.itnet")
    rows = loaded.model_.low[None]
    assert np.isfinite(loaded.compute_sobol_indices(n_samples=64).total_order).all()
    for method, arguments in (("predict", (rows, True)), ("suggest_runs", (1,)), ("calibrate_inputs", (0, 1))):
        with pytest.raises(ValueError, match="must be fitted again"):
            getattr(loaded, method)(*arguments)
    with pytest.raises(ValueError, match="keep_runs=True"):
        loaded.partial_fit(rows, loaded.predict(rows))
    assert not hasattr(loaded, "validation_")
