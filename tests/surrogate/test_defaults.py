"""Inputs on which a default Surrogate must not give a wrong result."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import least_squares

import itnet
from itnet import RotatedPCA, Surrogate

RNG = np.random.default_rng(0)
X, X_NEW = RNG.random((80, 2)), 0.1 + 0.8 * RNG.random((100, 2))
FAST_OPTIONS = {"n_hidden": 7, "max_iter": 2}  # the Gaussian processes do the work

pytestmark = pytest.mark.filterwarnings("error")


def simulate_wave(X):
    return np.sin(3 * X[:, :1] * np.linspace(0, 1, 40) + X[:, 1:2] - 1)


def compute_relative_error(predicted, expected):
    return np.sqrt(np.mean((predicted - expected) ** 2) / expected.var(axis=0).mean())


@pytest.mark.parametrize("level", [0, 1])
def test_a_smooth_field_with_round_off_boundaries_keeps_float64_accuracy(level):
    inputs = np.random.default_rng(1).random((150, 2))
    boundary = level + 2e-16 * np.random.default_rng(1).integers(-2, 3, (len(inputs), 10))
    model = Surrogate().fit(inputs, np.c_[simulate_wave(inputs), boundary])
    assert compute_relative_error(model.predict(X_NEW)[:, :40], simulate_wave(X_NEW)) < 2e-6
    assert not len(model.model_.nets)


@pytest.mark.parametrize("options", [{}, {"gaussian_process": False, "n_hidden": 15, "max_iter": 4}])
def test_finite_differences_of_float64_predictions_are_valid(options):
    model = Surrogate(**options).fit(X, simulate_wave(X).astype(np.float32))
    differences = [(model.predict(X_NEW + step) - model.predict(X_NEW)) / 1.5e-8 for step in 1.5e-8 * np.eye(2)]
    assert compute_relative_error(np.stack(differences, axis=2), model.jacobian(X_NEW)) < 0.05
    target = model.predict(X_NEW[:1])[0]
    solution = least_squares(lambda inputs: model.predict(inputs[None])[0] - target, [0.5, 0.5])
    np.testing.assert_allclose(solution.x, X_NEW[0], atol=1e-4)
    fast = model.predict(X_NEW.astype(np.float32))
    assert fast.dtype == np.float32
    np.testing.assert_allclose(fast, model.predict(X_NEW), atol=1e-5)


def test_non_negative_outputs_are_clipped_unless_disabled():
    outputs = np.maximum(simulate_wave(X), 0)
    assert Surrogate(**FAST_OPTIONS).fit(X, outputs).predict(X_NEW).min() == 0
    assert Surrogate(**FAST_OPTIONS, non_negative=False).fit(X, outputs).predict(X_NEW).min() < 0


def test_an_output_that_is_positive_by_chance_is_not_clipped():
    inputs = X[X.sum(axis=1) > 0.6]
    model = Surrogate().fit(inputs, inputs.sum(axis=1) - 0.55)
    assert model.predict([[0.15, 0.15]])[0] == pytest.approx(-0.25, abs=0.01)
    offsets = np.linspace(0.3, 1, 20)
    field = Surrogate().fit(inputs, inputs.sum(axis=1, keepdims=True) - offsets)
    np.testing.assert_allclose(field.predict([[0.15, 0.15]])[0], 0.3 - offsets, atol=0.01)


def test_inputs_and_outputs_that_span_decades_are_transformed():
    def simulate(inputs):
        return inputs[:, 0] ** 0.7 * (2 + np.sin(np.log10(inputs[:, 0]) + inputs[:, 1]))

    inputs, new = (np.c_[10 ** (6 * rows[:, 0] - 3), rows[:, 1]] for rows in (X, X_NEW))
    model = Surrogate().fit(inputs, simulate(inputs))
    np.testing.assert_allclose(model.predict(new), simulate(new), rtol=0.01)
    slopes = (simulate(new * [1.0001, 1]) - simulate(new * [0.9999, 1])) / (2e-4 * new[:, 0])
    np.testing.assert_allclose(model.jacobian(new)[:, 0], slopes, rtol=0.05)
    assert np.median(model.calibrate_inputs(1, noise_std=1e9).samples[:, 0]) < 5  # the prior is log-uniform


@pytest.mark.parametrize(("n_runs", "factors"), [(80, [10]), (80, [1e30, -3]), (2400, [10])])
def test_diverged_runs_are_named_and_excluded(n_runs, factors):
    inputs = np.random.default_rng(2).random((n_runs, 2))
    outputs, rows = simulate_wave(inputs), [7, 30][: len(factors)]
    outputs[rows] *= np.c_[factors]
    with pytest.warns(UserWarning, match=r"diverged.*rows \[7"):
        model = Surrogate((15, 15), max_iter=6, gaussian_process=n_runs < 2000).fit(inputs, outputs)
    assert model.validation_.suspect_runs.tolist() == rows
    assert compute_relative_error(model.predict(X_NEW), simulate_wave(X_NEW)) < 0.05


@pytest.mark.parametrize("factor", [-40, -1, 40])
def test_a_diverged_run_with_small_outputs_does_not_prevent_a_logarithm(factor):
    def simulate(rows):
        return 10 ** (4 * rows[:, :1]) * (2 + simulate_wave(rows)[:, ::8])

    outputs, row = simulate(X), np.argsort(X[:, 0])[10]
    outputs[row] *= factor
    with pytest.warns(UserWarning, match="diverged"):
        model = Surrogate().fit(X, outputs)
    assert model.validation_.suspect_runs.tolist() == [row]
    np.testing.assert_allclose(model.predict(X_NEW), simulate(X_NEW), rtol=0.01)


@pytest.mark.parametrize("noise_std", [0, 0.1])
def test_a_run_that_is_negative_by_the_trend_or_by_noise_is_kept(noise_std):
    outputs = np.exp(5 * X[:, 0] + X[:, 1]) + np.random.default_rng(1).normal(0, noise_std, len(X))
    outputs -= np.sort(outputs)[:2].mean()
    model = Surrogate().fit(X, outputs)
    assert not len(model.validation_.suspect_runs)
    assert model.validation_.relative_error < 0.01


def test_a_small_regime_is_not_taken_for_diverged_runs():
    outputs = simulate_wave(X) + 5 * (X.sum(axis=1, keepdims=True) > np.sort(X.sum(axis=1))[-5])
    assert not len(Surrogate(**FAST_OPTIONS).fit(X, outputs).validation_.suspect_runs)


def test_outside_range_covers_failed_and_empty_regions():
    inputs = np.random.default_rng(3).random((400, 2))
    inputs = inputs[np.linalg.norm(inputs - 0.35, axis=1) > 0.25]
    is_failed = np.linalg.norm(inputs - 0.8, axis=1) < 0.12
    model = Surrogate().fit(inputs, np.where(is_failed, np.nan, np.sin(inputs.sum(axis=1))))
    np.testing.assert_array_equal(model.validation_.failed_runs, np.flatnonzero(is_failed))
    assert model.outside_range([[0.35, 0.35], [0.8, 0.8], [0.8, 0.2]]).all(axis=1).tolist() == [True, True, False]
    assert (np.linalg.norm(model.suggest_runs(10) - 0.8, axis=1) > 0.08).all()


def test_categorical_inputs(tmp_path):
    frame, new = (pd.DataFrame(rows, columns=["a", "b"]) for rows in (X, X_NEW))
    for table in (frame, new):
        table.insert(1, "material", np.resize(["steel", "brass", "oak"], len(table)))

    def simulate(table):
        return np.sin(table.a + table.b) + table.material.map({"steel": 2.0, "brass": 0.0, "oak": -1.0})

    original = frame.copy()
    model = Surrogate().fit(frame, simulate(frame))
    pd.testing.assert_frame_equal(frame, original)
    np.testing.assert_allclose(model.predict(new), simulate(new), atol=0.01)
    model.save(tmp_path / "model")
    frozen = itnet.runtime.load(tmp_path / "model")
    for rows in (new.iloc[:, ::-1], new.to_numpy(), new.to_numpy().tolist()):
        np.testing.assert_array_equal(frozen.predict(rows), model.predict(new))
    slopes = np.cos(new.a + new.b).to_numpy()[:, None] * [1, 0, 1]
    np.testing.assert_allclose(model.jacobian(new), slopes, atol=0.05)
    assert model.compute_sobol_indices().first_order[1] > 0.9
    assert model.calibrate_inputs(2.7, 0.05, n_samples=200).best_inputs[1] == "steel"
    with pytest.raises(ValueError, match=r"'material' of X holds 'glass' in row 0"):
        model.predict(new.assign(material="glass"))
    with pytest.raises(ValueError, match="if it labels the runs, drop it"):
        Surrogate().fit(frame.assign(name=[f"run {index}" for index in frame.index]), simulate(frame))
    model.partial_fit(new[:30].assign(material="glass"), np.sin(new.a + new.b)[:30] + 1)
    np.testing.assert_allclose(model.predict(new.assign(material="glass")), np.sin(new.a + new.b) + 1, atol=0.02)


def test_a_small_output_keeps_its_accuracy_beside_a_discontinuous_one():
    def simulate(rows):
        return np.c_[np.sign(rows.sum(axis=1) - 1), 0.3 * np.sin(5 * rows[:, 0] - 5 * rows[:, 1])]

    errors = (Surrogate().fit(X, simulate(X)).predict(X_NEW) - simulate(X_NEW)).std(axis=0)
    assert errors[1] < 0.1 * errors[0]


def test_nets_are_kept_for_a_moving_front_whatever_the_thread_count():
    def simulate(rows):
        return np.tanh((np.linspace(0, 1, 40) - rows[:, :1] * (0.3 + 0.7 * rows[:, 1:])) / 0.03)

    one, two = (Surrogate(n_threads=n_threads).fit(X, simulate(X)) for n_threads in (1, 2))
    assert len(one.model_.nets) == 2
    assert compute_relative_error(one.predict(X_NEW), simulate(X_NEW)) < 0.08
    np.testing.assert_array_equal(one.predict(X_NEW, return_std=True), two.predict(X_NEW, return_std=True))
    indices = (model.compute_sobol_indices(n_samples=64).total_order for model in (one, two))
    np.testing.assert_array_equal(*indices)


def test_float32_round_off_is_far_below_the_held_out_error():
    noisy = simulate_wave(X) + np.random.default_rng(1).normal(0, 0.1, (len(X), 40))
    model, rows = Surrogate().fit(X, noisy), X_NEW.astype(np.float32)
    assert np.std(model.predict(rows) - model.predict(rows.astype(float))) < 2e-3 * model.validation_.rmse


def test_data_beyond_the_limits_is_refused():
    with pytest.raises(ValueError, match="the limit is 4,096"):
        Surrogate().fit(np.zeros((5, 5000)), np.zeros(5))
    with pytest.raises(ValueError, match="exceeds the limit of 268,435,456"):
        Surrogate().fit(np.zeros((2000, 2)), np.broadcast_to(0.0, (2000, 10**6)))
    with pytest.raises(ValueError, match="exceeds the limit of 268,435,456"):
        RotatedPCA().fit(np.broadcast_to(0.0, (2000, 10**6)))
    integers = np.broadcast_to(0, (10**9, 200))
    for fit in (RotatedPCA().fit, lambda Y: Surrogate().fit(Y[:, :2], Y)):
        with pytest.raises(ValueError, match="the limit is 100,000,000,000"):
            fit(integers)
    with pytest.raises(ValueError, match="weights; the limit"):
        Surrogate((4096,) * 20).fit(X, X)
