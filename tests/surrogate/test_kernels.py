"""The perceptron kernels against NumPy references and finite differences."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.optimize import check_grad, minimize
from scipy.spatial.distance import cdist
from scipy.special import expit
from sklearn.gaussian_process.kernels import RBF, Matern

from itcore import tiles
from itcore.surrogate import minibatch, perceptron
from itcore.surrogate.covariance import compute_covariance, compute_explained_variance, find_isolated_rows
from itcore.surrogate.likelihood import Likelihood
from itcore.surrogate.predict import Predictor
from itcore.surrogate.uncertainty import convert_std, convert_to_weights
from itnet.training.surrogate import gaussian_process
from itnet.training.surrogate.ensemble import create_weight_mask, initialize_weights, split_layers
from itnet.training.surrogate.shard import NetworkSpec

SHAPES = [(1, 1), (3, 2), (30, 40, 50), (5, 17, 16, 3), (50, 47, 9, 33)]


def predict_reference(network, weights, X):
    layers = split_layers(np.asarray(weights, float), network.sizes)
    for layer in layers[:-1]:
        X = X @ layer[:, :-1].T + layer[:, -1]
        X = X * expit(X) if network.silu else expit(X)
    X = X @ layers[-1][:, :-1].T + layers[-1][:, -1]
    X = expit(X) if network.sigmoid_output else X
    return X if network.decoder is None else X @ network.decoder[:, :-1].T + network.decoder[:, -1]


def create_problem(sizes, silu=True, sigmoid_output=False, n_decoded=0, n_rows=101):
    rng = np.random.default_rng(sum(sizes))
    decoder = rng.normal(0, 0.3, (n_decoded, sizes[-1] + 1)).astype(np.float32) if n_decoded else None
    network = NetworkSpec(
        sizes, silu, sigmoid_output, rng.uniform(0.5, 2, n_decoded or sizes[-1]).astype(np.float32), decoder
    )
    weights = rng.normal(0, 0.3, len(create_weight_mask(sizes))).astype(np.float32)
    X, T = rng.normal(size=(n_rows, sizes[0])), rng.normal(size=(n_rows, len(network.loss_weights)))
    T[rng.random(T.shape) < 0.1] = np.nan
    return network, weights, X, T


def pack_rows(X, T):
    return tiles.pack(np.column_stack([X, np.ones(len(X))]), padding=0), tiles.pack(T)


@pytest.mark.parametrize("sizes", SHAPES)
@pytest.mark.parametrize("kind", [(True, False, 0), (False, True, 0), (True, True, 70), (False, False, 2)])
def test_loss_and_gradient(sizes, kind):
    network, weights, X, T = create_problem(sizes, *kind)

    def compute_loss(w):
        return np.nansum(network.loss_weights * (predict_reference(network, w, X) - T) ** 2)

    loss, gradient = perceptron.compute_gradient(network, weights, *pack_rows(X, T))
    assert loss == pytest.approx(compute_loss(weights), rel=1e-5)
    assert perceptron.compute_errors(network, weights, *pack_rows(X, T))[0] == pytest.approx(loss)
    for direction in np.random.default_rng(0).normal(0, 1e-6, (5, len(weights))):
        change = (compute_loss(weights + direction) - compute_loss(weights - direction)) / 4
        assert gradient @ direction == pytest.approx(change, abs=1e-10 * np.linalg.norm(gradient))


def test_row_weights_equal_repeated_rows():
    network, weights, X, T = create_problem((4, 9, 3))
    counts = 1 + np.arange(len(X)) % 3
    inputs, targets = pack_rows(X, np.c_[T, counts])
    targets[:, -1] = np.nan_to_num(targets[:, -1], nan=1)
    repeated = pack_rows(X.repeat(counts, axis=0), T.repeat(counts, axis=0))
    for compute in (perceptron.compute_gradient, perceptron.compute_errors):
        actual, expected = (np.r_[*compute(network, weights, *rows)] for rows in ((inputs, targets), repeated))
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-3)


def test_errors_of_the_last_units():
    network, weights, X, T = create_problem((4, 9, 3))
    expected = np.nansum((network.loss_weights * (predict_reference(network, weights, X) - T)) ** 2, axis=0)
    np.testing.assert_allclose(perceptron.compute_errors(network, weights, *pack_rows(X, T))[1], expected, rtol=1e-5)


def run_steps(network, weights, X, T, rates, penalty=0.0, n_threads=1, n_calls=1):
    inputs, targets = pack_rows(X, T)
    weights, state = weights.astype(np.float32), np.zeros(minibatch.get_state_size(network.sizes), np.float32)
    decay = np.full(len(weights), penalty, np.float32)
    for call, part in enumerate(np.split(np.float32(rates), n_calls)):
        batches = np.tile(np.arange(len(inputs)), (len(part), 1))
        minibatch.run_steps(
            network, weights, inputs, targets, batches, part, decay, len(X), state, call * len(part), n_threads
        )
    return weights


def test_steps_match_a_numpy_reference():
    network, weights, X, T = create_problem((4, 6, 3), n_rows=96)
    expected = weights.astype(float)
    layers = split_layers(expected, network.sizes)
    states = [
        SimpleNamespace(mean=0, square=0, moments=[0, 0], bases=[np.eye(side) for side in layer.shape])
        for layer in layers
    ]
    for step in range(1, 6):
        first = np.column_stack([X, np.ones(len(X))])
        total = first @ layers[0].T
        second = np.column_stack([total * expit(total), np.ones(len(X))])
        output_deltas = np.nan_to_num(second @ layers[1].T - T) * network.loss_weights
        hidden_deltas = output_deltas @ layers[1][:, :-1] * expit(total) * (1 + total * expit(-total))
        for layer, state, deltas, source in zip(layers, states, (hidden_deltas, output_deltas), (first, second)):
            left, right = state.bases
            gradient = left.T @ (deltas.T @ source / len(X) + 0.1 * layer) @ right
            state.mean, state.square = 0.92 * state.mean + 0.08 * gradient, 0.93 * state.square + 0.07 * gradient**2
            layer -= 0.01 * left @ (state.mean / (1 - 0.92**step) / np.sqrt(state.square / (1 - 0.93**step))) @ right.T
            for side, values in enumerate((deltas, source)):
                state.moments[side] = 0.5 * state.moments[side] + values.T @ values
                shift = 1e-6 * np.trace(state.moments[side])
                q, r = np.linalg.qr(state.moments[side] @ state.bases[side] + shift * state.bases[side])
                state.bases[side] = q * np.sign(r.diagonal())
    np.testing.assert_allclose(run_steps(network, weights, X, T, [0.01] * 5, 0.1), expected, atol=1e-4)


@pytest.mark.parametrize("sizes", [(6, 2), (450, 2), (3, 450)])
def test_steps_reach_the_ridge_solution(sizes):
    network, weights, X, T = create_problem(sizes)
    network, T, source = (
        network._replace(loss_weights=np.ones(sizes[1], np.float32)),
        np.nan_to_num(T),
        np.c_[X, X[:, 0] ** 0],
    )
    expected = np.linalg.solve(source.T @ source / len(X) + 0.5 * np.eye(sizes[0] + 1), source.T @ T / len(X)).T
    actual = run_steps(network, weights, X, T, np.linspace(0.05, 0, 600), 0.5)
    np.testing.assert_allclose(actual, expected.ravel(), atol=1e-3)


def test_thread_and_call_counts_do_not_change_results():
    network, _, X, T = create_problem((20, 95, 95, 8), n_rows=280)
    weights = initialize_weights(network, np.random.default_rng(0)).astype(np.float32)
    expected = run_steps(network, weights, X, T, [0.01] * 30)
    np.testing.assert_array_equal(expected, run_steps(network, weights, X, T, [0.01] * 30, n_threads=2, n_calls=3))
    one, three = (perceptron.compute_gradient(network, weights, *pack_rows(X, T), n_threads)[1] for n_threads in (1, 3))
    np.testing.assert_array_equal(one, three)


@pytest.mark.parametrize("sizes", SHAPES)
@pytest.mark.parametrize("silu", [True, False])
def test_prediction_and_jacobian(sizes, silu):
    network, weights, X, _ = create_problem(sizes, silu, not silu)
    rng, nets = np.random.default_rng(1), np.stack([weights, weights[::-1]])
    centre, inverse_scale = rng.normal(size=sizes[0]), rng.uniform(0.5, 1, sizes[0])
    decoder, scale, offset = rng.normal(size=(21, sizes[-1])), rng.normal(size=21), rng.normal(size=21)
    inverse_length_scale, points = rng.uniform(0.5, 1, sizes[0]) / sizes[0] ** 0.5, rng.normal(size=(110, sizes[0]))
    expansions = [
        SimpleNamespace(
            first_target=k,
            is_squared_exponential=not k,
            inverse_length_scale=inverse_length_scale,
            points=points,
            coefficients=rng.normal(size=(110, sizes[-1] - k)),
        )
        for k in range(min(2, sizes[-1]))
    ]

    def predict_expected(X):
        X = (X - centre) * inverse_scale
        targets = np.mean([predict_reference(network, net, X) for net in nets], axis=0)
        distance = np.linalg.norm((X[:, None] - points) * inverse_length_scale, axis=2)
        matern = (1 + 5**0.5 * distance + 5 / 3 * distance**2) * np.exp(-(5**0.5) * distance)
        for part in expansions:
            targets[:, part.first_target :] += (
                np.exp(-(distance**2) / 2) if part.is_squared_exponential else matern
            ) @ part.coefficients
        return targets @ decoder.T * scale + offset

    no_bounds = np.full(21, -np.inf), np.ones(21)
    arguments = sizes, silu, not silu, nets, expansions, centre, inverse_scale, decoder, scale, offset, *no_bounds
    predictor = Predictor(*arguments, max_round_off=np.inf if silu else 0)
    outputs, n_invalid_rows = predictor.predict(X, np.float64)
    assert n_invalid_rows == 0
    np.testing.assert_allclose(outputs, predict_expected(X), atol=1e-11, rtol=0)
    fast = predictor.predict(X, np.float32, 1, True)[0]
    np.testing.assert_allclose(fast, outputs, atol=2e-4)
    np.testing.assert_array_equal(fast[57:58], predictor.predict(X[57:58], np.float32, 1, True)[0])
    np.testing.assert_array_equal(outputs[57:58], predictor.predict(X[57:58], np.float64)[0])
    jacobian = np.stack(
        [(predict_expected(X[:3] + h) - predict_expected(X[:3] - h)) / 2e-6 for h in 1e-6 * np.eye(sizes[0])], axis=2
    )
    np.testing.assert_allclose(predictor.compute_jacobian(X[:3], np.float64)[0], jacobian, atol=2e-4)


@pytest.mark.parametrize("use_float32", [False, True])
def test_prediction_applies_logarithms_floors_and_powers(use_float32):
    X, ones = np.random.default_rng(0).normal(size=(20, 3)) * (1, 1, 1e-3), np.ones(3)
    X[0, 0], identity = -1e200, np.eye(3, 4).reshape(1, -1)
    log_scale, floor, power = np.array([0.1, 0, 0]), np.array([-np.inf, 0, -np.inf]), np.array([0, 2, 1])
    arguments = identity, (), 0 * ones, ones, np.eye(3), ones, 0 * ones, floor, power, log_scale
    outputs = Predictor((3, 3), True, False, *arguments).predict(X, np.float64, 1, use_float32)[0]
    expected = np.c_[np.exp(np.arcsinh(X[:, 0] / 0.1)), np.maximum(X[:, 1], 0) ** 2, X[:, 2]]
    np.testing.assert_allclose(outputs, expected, rtol=1e-4 if use_float32 else 1e-12)


def test_invalid_shapes_raise():
    network, weights, X, T = create_problem((3, 4, 2))
    inputs, targets = pack_rows(X, T)
    for arguments in [
        (network, weights[1:], inputs, targets),
        (network, weights, inputs[1:], targets),
        (network, weights, targets, targets),
        (network._replace(sizes=(3, 0, 2)), weights, inputs, targets),
        (network._replace(decoder=np.ones((2, 2), np.float32)), weights, inputs, targets),
    ]:
        with pytest.raises(ValueError):
            perceptron.compute_gradient(*arguments)
    state = np.zeros(minibatch.get_state_size(network.sizes), np.float32)
    with pytest.raises(ValueError, match="tile indices from 0 to 2"):
        minibatch.run_steps(network, weights, inputs, targets, np.array([[3]]), weights[:1], weights, 1, state, 0)
    with pytest.raises(ValueError, match="do not match"):
        Predictor((3, 5, 2), True, False, weights[None], (), X[0], X[0], np.eye(2), T[0], T[0], T[0], T[0])


@pytest.mark.parametrize("reference", [RBF(), Matern(nu=2.5)])
@pytest.mark.parametrize(("n_rows", "n_targets"), [(1, 1), (7, 18), (32, 1), (53, 5)])
def test_the_marginal_likelihood_matches_dense_algebra(reference, n_rows, n_targets):
    rng = np.random.default_rng(0)
    points, targets = rng.normal(size=(n_rows, 3)), rng.normal(size=(n_rows, n_targets)) * rng.random(n_targets)
    weights, parameters = rng.uniform(0.5, 2, n_rows), rng.normal(-1, 0.3, 4)
    likelihood = Likelihood(points, targets, weights, type(reference) is RBF)
    covariance = reference(points * np.exp(parameters[1:])) + np.diag(np.exp(parameters[0]) / weights)
    amplitudes, norms = (targets * np.linalg.solve(covariance, targets)).sum(axis=0), np.linalg.norm(targets, axis=0)
    penalty = np.linalg.slogdet(covariance)[1] + 3 * parameters[1:].var() / 2**2
    expected = np.average(np.log(amplitudes), weights=norms) / 2 + penalty / (2 * n_rows)
    assert likelihood.compute_loss(parameters) == pytest.approx(expected, abs=1e-10)
    assert check_grad(likelihood.compute_loss, likelihood.compute_gradient, parameters) < 1e-5
    np.testing.assert_allclose(likelihood.compute_precision(parameters), np.linalg.inv(covariance), atol=1e-10)


@pytest.mark.parametrize("seed", range(4))
def test_the_likelihood_reaches_scipys_bounded_minimum(seed):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(50, 4))
    targets = np.sin(points[:, :1] + points[:, 1:2] ** 2 / 4) + rng.normal(0, 0.05 * (seed % 2), (50, 1))
    likelihood, lower, upper = Likelihood(points, targets, np.ones(50), seed < 2), np.r_[-9, [-3] * 4], np.zeros(5)
    parameters, loss = likelihood.minimize_loss(np.full(5, -1.5), lower, upper, 60)
    expected = minimize(likelihood.compute_loss, np.full(5, -1.5), bounds=np.c_[lower, upper])
    assert ((lower <= parameters) & (parameters <= upper)).all()
    assert loss == pytest.approx(likelihood.compute_loss(parameters))
    assert loss < expected.fun + 0.005


def test_an_indefinite_covariance_has_a_large_loss():
    likelihood = Likelihood(np.zeros((9, 2)), np.ones((9, 1)), np.ones(9), True)
    assert likelihood.minimize_loss(np.full(3, -99.0), np.full(3, -99.0), np.zeros(3), 9)[1] == 1e3


def test_a_process_beyond_the_coefficient_bound_keeps_its_accuracy():
    points = np.random.default_rng(0).uniform(-1, 1, (100, 2))
    sample = gaussian_process.Sample(points, np.sin(6 * points[:, :1]), np.ones(100), np.arange(100))
    posterior = gaussian_process.compute_posterior(sample, gaussian_process.Kernel(True, np.array([-40.0, 0, -3])))
    assert np.linalg.norm(posterior.coefficients) < gaussian_process.MAX_COEFFICIENT_NORM
    assert posterior.errors.std() < 0.02


@pytest.mark.parametrize("reference", [RBF(), Matern(nu=2.5)])
def test_covariance_matches_scikit_learn(reference):
    rows, points = np.split(np.random.default_rng(0).normal(0, 3, (50, 2)), [13])
    actual = compute_covariance(rows, points, type(reference) is RBF)
    np.testing.assert_allclose(actual, reference(rows, points), rtol=1e-12, atol=1e-30)


@pytest.mark.parametrize(("n_rows", "n_points"), [(0, 3), (1, 1), (21, 38)])
def test_explained_variance_and_isolation_match_dense_algebra(n_rows, n_points):
    rng = np.random.default_rng(0)
    rows, points, radii = rng.random((n_rows, 3)), rng.random((n_points, 3)), 0.4 * rng.random(n_rows)
    whitening, distances = np.tril(rng.standard_normal((n_points, n_points))), cdist(rows, points)
    expected = ((np.exp(-(distances**2) / 2) @ whitening.T) ** 2).sum(axis=1)
    np.testing.assert_allclose(compute_explained_variance(rows, points, whitening, True), expected)
    np.testing.assert_array_equal(find_isolated_rows(rows, points, radii**2), distances.min(axis=1) > radii)


@pytest.mark.parametrize("bandwidth", [0.1, 2, np.inf])
def test_weights_mix_gaussian_and_equal_weights(bandwidth):
    distances = np.random.default_rng(0).exponential(size=(5, 19))
    gaussian, is_included = np.exp(-distances / (2 * bandwidth**2)), ~np.eye(5, 19, dtype=bool)
    gaussian *= is_included
    expected = 0.8 * gaussian / gaussian.sum(axis=1, keepdims=True) + 0.2 * is_included / 18
    np.testing.assert_allclose(convert_to_weights(np.where(is_included, distances, np.inf), bandwidth), expected, 1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_deviations_are_converted_to_the_units_of_the_outputs(dtype):
    std, outputs = np.random.default_rng(0).uniform(0.1, 2, (2, 4, 3)).astype(dtype)
    (s0, s1, s2), (y0, y1, _) = std.T, outputs.T
    expected = np.c_[y0 * np.expm1(s0), 2 * s1 * (np.sqrt(y1) + s1), s2]
    convert_std(std, outputs, np.array([0, 0.5, 1]))
    np.testing.assert_allclose(std, expected, rtol=1e-5)


def test_process_validation_errors_match_a_refit():
    rng = np.random.default_rng(0)
    points, weights, groups = rng.normal(size=(40, 2)), rng.uniform(0.5, 2, 40), np.maximum(np.arange(40), 9)
    targets = np.sin(points[:, :1]) + rng.normal(0, 0.1, (40, 1))
    kernel, covariance = gaussian_process.Kernel(True, np.array([-4.0, 0, 0])), RBF()(points)
    _, coefficients, errors, _ = gaussian_process.compute_posterior(
        gaussian_process.Sample(points, targets, weights, groups), kernel
    )
    noisy = covariance + np.diag(((targets - covariance @ coefficients) / coefficients)[:, 0])
    np.testing.assert_allclose((noisy - covariance).diagonal() * weights, (noisy - covariance)[0, 0] * weights[0], 1e-5)
    for is_excluded in (groups == 9, groups == 20):
        solution = np.linalg.solve(noisy[~is_excluded][:, ~is_excluded], targets[~is_excluded])
        refit = covariance[is_excluded][:, ~is_excluded] @ solution
        np.testing.assert_allclose(errors[is_excluded], refit - targets[is_excluded], atol=1e-7)
