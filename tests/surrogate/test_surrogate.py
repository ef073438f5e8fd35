"""Surrogate through its public interface."""

import dataclasses
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import itnet
from itnet import RotatedPCA, Surrogate
from itnet.datasets import sonar_reverberation
from itnet.runtime.table import Columns
from itnet.training.loop import Session
from itnet.training.shards import ShardGroup
from itnet.training.surrogate.fit import fit_emulator
from itnet.training.surrogate.options import create_options
from itnet.training.surrogate.shard import RunShard, create_annotations

PAPER_OPTIONS = {"solver": "rprop", "loss": "target", "output": "sigmoid"}
FAST_OPTIONS = {"n_hidden": (15, 15), "max_iter": 8}


def simulate_decay_curves(rows, seed=0):
    X, time = np.random.default_rng(seed).random((rows, 3)), np.linspace(0, 2, 20)
    return X, 3 + (1 + X[:, :1]) * np.exp(-X[:, 1:2] * time) * np.cos((1 + X[:, 2:]) * time)


X, Y = simulate_decay_curves(120)
X_NEW, Y_NEW = simulate_decay_curves(300, seed=1)


def compute_relative_error(predicted, expected=Y_NEW):
    return np.sqrt(np.mean((predicted - expected) ** 2) / expected.var(axis=0).mean())


@pytest.fixture(scope="module")
def model():
    return Surrogate().fit(X, Y)


@parametrize_with_checks([Surrogate(8, max_iter=2), Surrogate(8, **PAPER_OPTIONS, max_iter=60)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_the_default_is_accurate_on_a_few_runs(model):
    assert compute_relative_error(model.predict(X_NEW)) < 0.003
    assert compute_relative_error(Surrogate(gaussian_process=False, max_iter=10).fit(X, Y).predict(X_NEW)) < 0.03


def test_the_default_does_not_learn_noise_or_irrelevant_inputs():
    rng = np.random.default_rng(0)
    wide, wide_new = (np.column_stack([rows, rng.random((len(rows), 7))]) for rows in (X, X_NEW))
    noise = 0.5 * np.sqrt(Y.var(axis=0).mean())
    fitted = Surrogate(gaussian_process=False, max_iter=12).fit(wide, Y + rng.normal(0, noise, Y.shape))
    assert compute_relative_error(fitted.predict(wide_new)) < 0.25


def test_the_default_on_a_large_set():
    inputs, levels = sonar_reverberation(3000)
    fitted = Surrogate(max_iter=12).fit(inputs[:2500], levels[:2500, ::6])
    predicted = fitted.predict(inputs[2500:])
    assert predicted.dtype == np.float32
    assert compute_relative_error(predicted, levels[2500:, ::6]) < 0.15


def test_a_rare_event_in_a_large_set_is_kept(monkeypatch):
    monkeypatch.setattr("itnet.training.surrogate.fit.MAX_POINTS", 150)  # so that the processes are sure to miss it
    inputs = np.random.default_rng(0).random((6000, 2))
    outputs = np.column_stack([np.sin(3 * inputs[:, 0]), inputs[:, 1] + 30 * np.maximum(inputs.sum(axis=1) - 1.9, 0)])
    fitted = Surrogate((31, 31), max_iter=30).fit(inputs, outputs)
    assert fitted.predict([[0.98, 0.98]])[0, 1] == pytest.approx(0.98 + 30 * 0.06, abs=0.3)


def test_stops_early_when_there_is_nothing_to_learn():
    fitted = Surrogate(8, max_iter=90).fit(X, np.random.default_rng(0).normal(size=(len(X), 4)))
    assert fitted.report_.stop_reason == "converged"
    assert fitted.predict(X_NEW).std() < 0.3


def test_the_papers_net_is_equations_1_to_5():
    fitted = Surrogate((7,), 4, rotation=np.eye(4)[::-1], **PAPER_OPTIONS, max_iter=300).fit(X, Y)
    layer, (weights,) = RotatedPCA(4, rotation=np.eye(4)[::-1]).fit(Y), fitted.model_.nets
    np.testing.assert_allclose(fitted.output_matrix_, layer.output_matrix_, atol=1e-12)
    values = (X - X.mean(axis=0)) / X.std(axis=0)
    for matrix in (weights[:28].reshape(7, 4), weights[28:].reshape(4, 8)):
        values = 1 / (1 + np.exp(-values @ matrix[:, :-1].T - matrix[:, -1]))
    np.testing.assert_allclose(fitted.predict(X), values @ fitted.output_matrix_.T + fitted.output_bias_, atol=1e-5)
    errors, targets = fitted.errors(X, Y), layer.transform(Y)
    assert fitted.n_iter_ == 300
    assert errors.target == pytest.approx(np.sqrt(np.mean((values - targets) ** 2)), rel=1e-3)
    assert errors.data == pytest.approx(np.sqrt(np.mean((fitted.predict(X) - Y) ** 2)))
    assert errors.truncation == pytest.approx(np.sqrt(np.mean((layer.inverse_transform(targets) - Y) ** 2)))
    assert errors.data**2 == pytest.approx(errors.truncation**2 + errors.network**2, rel=1e-4)


@pytest.mark.parametrize("solver", ["auto", "gradient", "rprop", "lbfgs"])
@pytest.mark.parametrize(("loss", "output"), [("data", "linear"), ("data", "sigmoid"), ("target", "linear")])
@pytest.mark.parametrize("missing_fraction", [0, 0.1])
def test_every_solver_learns_every_objective(solver, loss, output, missing_fraction):
    incomplete = np.where(np.random.default_rng(0).random(Y.shape) < missing_fraction, np.nan, Y)
    max_iter = {"auto": 6, "gradient": 2000}.get(solver, 300)
    fitted = Surrogate(12, 5, rotation="random", solver=solver, loss=loss, output=output, max_iter=max_iter)
    assert compute_relative_error(fitted.fit(X, incomplete).predict(X_NEW)) < 0.2


@pytest.mark.parametrize(("solver", "max_iter"), [("auto", 6), ("lbfgs", 100)])
def test_a_penalty_on_a_linear_net_is_ridge_regression(solver, max_iter):
    fitted = Surrogate((), solver=solver, penalty=0.5, max_iter=max_iter, gaussian_process=False, output_weights=None)
    scaler = StandardScaler().fit(X)
    ridge = Ridge(0.5 * len(X)).fit(scaler.transform(X), Y)
    tolerance = 0.01 if solver == "lbfgs" else 0.3  # early stopping may keep weights from before the end
    assert compute_relative_error(fitted.fit(X, Y).predict(X_NEW), ridge.predict(scaler.transform(X_NEW))) < tolerance


def test_missing_values_in_unrelated_outputs_are_ignored():
    outputs, expected = (np.column_stack([rows[:, 0] ** 2, np.sin(3 * rows[:, 1])]) for rows in (X, X_NEW))
    outputs[np.random.default_rng(0).random(outputs.shape) < 0.4] = np.nan
    fitted = Surrogate(**FAST_OPTIONS).fit(X, outputs)
    assert compute_relative_error(fitted.predict(X_NEW), expected) < 0.06
    assert fitted.score(X, outputs) > 0.99
    assert fitted.errors(X, outputs).data < 0.02


def test_units_and_offsets_do_not_matter(model):
    fitted = Surrogate().fit(X * (1e-9, 1, 1e9) + (0, 1e6, 0), Y * 1e-20 + 1e-14)
    assert compute_relative_error((fitted.predict(X_NEW * (1e-9, 1, 1e9) + (0, 1e6, 0)) - 1e-14) * 1e20) < 0.003


def test_small_outputs_are_not_ignored():
    outputs, expected = (np.column_stack([1e6 * rows[:, 0] ** 2, 1e-6 * np.sin(3 * rows[:, 1])]) for rows in (X, X_NEW))
    assert compute_relative_error(Surrogate(**FAST_OPTIONS).fit(X, outputs).predict(X_NEW)[:, 1], expected[:, 1]) < 0.02


def test_weights_choose_what_one_component_keeps():
    for favoured in ("a", "b"):
        fitted = Surrogate(8, 1, output_weights={favoured: 1e4}, max_iter=4).fit(
            X, pd.DataFrame(X[:, :2], columns=["a", "b"])
        )
        errors = (fitted.predict(X_NEW) - X_NEW[:, :2]).std(axis=0)
        assert errors["ab".index(favoured)] < 0.1 * errors.max()


def test_logs_and_their_jacobian():
    outputs, expected = (np.column_stack([np.exp(12 * r[:, 0] - 5 * r[:, 1]), r[:, 2] - 0.5]) for r in (X, X_NEW))
    fitted = Surrogate(**FAST_OPTIONS, log=[0]).fit(X, outputs)
    np.testing.assert_allclose(fitted.predict(X_NEW)[:, 0], expected[:, 0], rtol=0.02)
    jacobian = fitted.jacobian(X_NEW)
    np.testing.assert_allclose((jacobian[:, 0] / expected[:, :1]).mean(axis=0), [12, -5, 0], atol=0.05)
    np.testing.assert_allclose(jacobian[:, 1].mean(axis=0), [0, 0, 1], atol=0.02)


def test_jacobian_is_the_derivative_of_predict(model):
    jacobian = [(model.predict(X_NEW + h) - model.predict(X_NEW - h)) / 2e-3 for h in 1e-3 * np.eye(3)]
    np.testing.assert_allclose(model.jacobian(X_NEW), np.stack(jacobian, axis=2), atol=2e-3)


@pytest.mark.parametrize(
    "options", [FAST_OPTIONS, {**FAST_OPTIONS, "log": True}, {**PAPER_OPTIONS, "rotation": "random", "n_components": 3}]
)
def test_constant_outputs_and_inputs(options):
    inputs, outputs = (
        np.column_stack([X, np.full(len(X), 0.1)]),
        np.column_stack([Y[:, 3:5], np.tile([0.1, 7e9], (len(X), 1))]),
    )
    outputs[5, 2] = np.nan
    fitted = Surrogate(**{"n_hidden": 5, "max_iter": 20, **options}).fit(inputs, outputs)
    assert (fitted.predict(inputs + 0.3)[:, 2:] == [0.1, 7e9]).all()
    assert not fitted.jacobian(inputs)[:, 2:].any()
    assert not fitted.jacobian(inputs)[:, :, 3].any()
    assert (Surrogate(**FAST_OPTIONS).fit(X, np.full(len(X), 0.1)).predict(X_NEW) == 0.1).all()


def test_rows_threads_and_layouts_do_not_change_predictions(model):
    expected = model.predict(X_NEW)
    np.testing.assert_array_equal(np.concatenate([model.predict(row[None]) for row in X_NEW[:60]]), expected[:60])
    np.testing.assert_array_equal(model.model_.predict(np.asfortranarray(X_NEW)[::-1], threads=3), expected[::-1])
    one, two = (Surrogate(**FAST_OPTIONS, n_threads=threads).fit(X, Y).predict(X_NEW) for threads in (1, 2))
    np.testing.assert_array_equal(one, two)


def test_names_range_and_model_file(tmp_path):
    frame, new = (pd.DataFrame(rows, columns=["a", "b", "c"]) for rows in (X, X_NEW[:5] * 0.5 + 0.25))
    fitted = Surrogate(**FAST_OPTIONS, log=["y0"]).fit(frame, pd.DataFrame(Y).add_prefix("y"))
    fitted.save(tmp_path / "model")
    expected, frozen = fitted.predict(new), itnet.runtime.load(tmp_path / "model")
    for copy in (itnet.load(tmp_path / "model"), pickle.loads(pickle.dumps(fitted))):
        np.testing.assert_array_equal(copy.predict(new), expected)
    reversed_frame = new.iloc[::-1, ::-1]
    pd.testing.assert_frame_equal(frozen.predict(reversed_frame), pd.DataFrame(expected).add_prefix("y").iloc[::-1])
    np.testing.assert_array_equal(frozen.jacobian(reversed_frame), fitted.jacobian(new)[::-1, :, ::-1])
    outside = fitted.outside_range(reversed_frame.assign(c=1.1))
    assert outside["c"].all()
    assert not outside[["a", "b"]].any(axis=None)
    assert not fitted.outside_range(new.assign(c=1.1), margin=0.2).any(axis=None)


def test_inconsistent_model_fields_raise(model):
    frozen = model.model_
    out_of_range = dataclasses.replace(frozen.expansions[0], first_target=frozen.sizes[-1])
    for change in [
        {"sizes": (3, 10**9, 2)},
        {"sizes": ()},
        {"nets": frozen.nets[:, 1:]},
        {"expansions": (out_of_range,)},
    ]:
        with pytest.raises(ValueError):
            dataclasses.replace(frozen, **change)


@pytest.mark.parametrize(("solver", "max_iter", "rows"), [("auto", 6, 300), ("auto", 6, 2400), ("lbfgs", 150, 300)])
def test_several_shards(solver, max_iter, rows):
    inputs, outputs = simulate_decay_curves(rows)
    shards = ShardGroup(
        [
            RunShard(inputs[part], outputs[part], 0, 0, create_annotations(len(part), part[0]))
            for part in np.split(np.arange(rows), [1, rows // 3])
        ]
    )
    options = create_options(
        Surrogate((15, 15), solver=solver, max_iter=max_iter, gaussian_process=rows < 2000), Columns(20)
    )
    fitted = fit_emulator(shards, Columns(3), Columns(20), options, Session(), np.random.default_rng(0))
    assert compute_relative_error(fitted.predict(X_NEW)) < 0.05


def test_a_callback_stops_the_fit():
    fitted = Surrogate(callback=lambda progress: progress.iteration == 2).fit(X, Y)
    assert (fitted.n_iter_, fitted.report_.stop_reason) == (2, "callback")
    assert np.isfinite(fitted.predict(X_NEW)).all()


def replace_cell(array, value):
    array = array.copy()
    array[4, 1] = value
    return array


@pytest.mark.parametrize(
    ("options", "inputs", "outputs", "message"),
    [
        ({}, replace_cell(X, np.nan), Y, "column 1 of X holds nan in row 4"),
        ({}, X, replace_cell(Y, np.inf), "column 1 of Y holds inf in row 4"),
        ({}, X, replace_cell(Y, 1e300), "column 1 of Y holds 1e.300 in row 4"),
        ({}, X, Y[1:], "X has 120 rows but Y has 119"),
        ({}, X[:1], Y[:1], "at least 2 runs"),
        ({}, X, Y * np.r_[1, np.nan, np.ones(18)], "column 1 of the outputs has no observed values"),
        ({"n_components": 21}, X, Y, "n_components=21 is more than"),
        ({"log": True}, X, replace_cell(Y, 0), "column 1 of Y holds 0.0 in row 4: log"),
        ({"log": ["flux"]}, X, Y, "log names 'flux'"),
        ({"output_weights": [1, 2]}, X, Y, "20 positive numbers"),
        ({"n_hidden": (4, 0)}, X, Y, "n_hidden"),
    ],
)
def test_invalid_training_input(options, inputs, outputs, message):
    with pytest.raises(ValueError, match=message):
        Surrogate(**options).fit(inputs, outputs)


def test_invalid_prediction_input(model):
    assert np.isfinite(model.predict(replace_cell(X, 1e30))).all()
    for method in (model.predict, model.jacobian):
        with pytest.raises(ValueError, match="column 1 of X holds nan in row 4"):
            method(replace_cell(X, np.nan))
        with pytest.raises(ValueError, match="too far outside"):
            method(replace_cell(X, 1e60))


@pytest.mark.parametrize("design", ["grid", "repeats"])
def test_predictions_hold_between_gridded_or_repeated_runs(design):
    def simulate(X):
        t = np.linspace(0, 1, 30)
        return (1 + X[:, :1]) * np.exp(-2 * X[:, 1:2] * t) * np.cos((3 + 5 * X[:, 2:]) * t)

    rng, levels = np.random.default_rng(0), np.linspace(0, 1, 6)
    grid = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(-1, 3)
    X, new = grid if design == "grid" else np.repeat(rng.random((60, 3)), 4, axis=0), rng.random((200, 3))
    assert np.std(Surrogate().fit(X, simulate(X)).predict(new) - simulate(new)) < 0.06 * simulate(new).std()


def test_small_outputs_are_scaled_up_unless_they_are_noise():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (400, 12))
    small = [x[:, 1] ** 2, x[:, 2] * x[:, 3], np.sin(8 * x[:, 4]), x[:, 5] > 0.98, *rng.standard_normal((11, 400))]
    y = np.column_stack([x[:, 0], 1e-12 * np.transpose(small)])
    std = (Surrogate(max_iter=1, gaussian_process=False).fit(x, y).model_.data_transform.sqrt_output_weight * y).std(
        axis=0
    )
    np.testing.assert_allclose(std / std[0], [1] + [0.1] * 4 + [0] * 11, atol=1e-10)
