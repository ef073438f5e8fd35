"""Exported ITNet and MaskedPCA models project and reconstruct as the library does."""

import dataclasses
import functools
import warnings

import numpy as np
import pytest
from exported import assert_close, call_per_row, compile_model, run_onnx
from reference import add_missing_values, create_random_net, decode

import itnet
from itnet.runtime import Reducer
from itnet.runtime.scaling import Scaling
from itnet.runtime.table import Columns

ESTIMATORS = {
    "net": itnet.ITNet(2, 8, angles={0: 360, 1: 24}),
    "wide net": itnet.ITNet(2, 4),
    "sigmoid inputs and outputs": itnet.ITNet(2, 6, input_activation="sigmoid", output_activation="sigmoid"),
    "no hidden layer": itnet.ITNet(2, 0, output_activation="sigmoid"),
    "PCA": itnet.MaskedPCA(3, angles=[0]),
}
N_COLUMNS, CONSTANT_COLUMN, EMPTY_COLUMN = 14, 4, 5


def simulate_rows(n_rows, seed):
    rng = np.random.default_rng(seed)
    latent = rng.uniform(-1, 1, (n_rows, 2))
    X = np.tanh(latent @ np.random.default_rng(0).normal(0, 0.6, (2, N_COLUMNS))) + rng.normal(0, 0.01, (n_rows, 14))
    X[:, :3] = X[:, :3] * [150, 8, 1] + [0, 12, 1e6]
    X[:, CONSTANT_COLUMN], X[:, EMPTY_COLUMN] = 7, np.nan
    return X


@functools.cache
def fit_reducer(name):
    with warnings.catch_warnings(action="ignore"):
        return ESTIMATORS[name].set_params(max_iter=15).fit(simulate_rows(250, 1))


@pytest.mark.parametrize("name", ESTIMATORS)
def test_projections_match_the_library(name, tmp_path):
    estimator, X = fit_reducer(name), simulate_rows(80, 2)
    X[40:] = add_missing_values(X[40:], 0.2)
    X[:20, [CONSTANT_COLUMN, EMPTY_COLUMN]] = 123  # ignored
    X[-1], X[-2, :6], X[-2, 7:] = np.nan, np.nan, np.nan
    X[-2, [CONSTANT_COLUMN, 6]] = 7, 0.1  # one informative value is too few
    expected_latent, expected_rows = estimator.transform(X), estimator.reconstruct(X)
    assert np.isnan(expected_latent[:, 0]).tolist() == [False] * 78 + [True] * 2

    library = compile_model(estimator, tmp_path)
    latent, statuses = call_per_row(library.model_transform, X, estimator.n_components_)
    assert statuses.tolist() == [0] * 78 + [2] * 2
    for actual in (latent, (onnx_outputs := run_onnx(estimator, tmp_path, X))[0]):
        assert_close(actual, expected_latent)
    assert_close(onnx_outputs[1], expected_rows)
    assert_close(call_per_row(library.model_reconstruct, X, N_COLUMNS)[0], expected_rows)
    assert_close(call_per_row(library.model_inverse_transform, latent, N_COLUMNS)[0], expected_rows)


def test_distant_rows_stop_at_the_bounds_and_invalid_rows_fail(tmp_path):
    estimator, X = fit_reducer("wide net"), simulate_rows(23, 3)
    X = np.nan_to_num(estimator.inverse_transform(3 * estimator.transform(X)))
    expected, codebook = estimator.transform(X), estimator.model_.net.codebook
    assert np.isclose(expected[:, 0], codebook[:, 0].max() + np.ptp(codebook[:, 0]) / 2).any()
    X[0, 3], X[1, CONSTANT_COLUMN], X[2, 3], expected[:3] = np.inf, -np.inf, 1e200, np.nan

    library = compile_model(estimator, tmp_path)
    latent, statuses = call_per_row(library.model_transform, X, 2)
    assert statuses.tolist() == [1] * 3 + [0] * 20
    assert_close(latent, expected)
    assert_close(run_onnx(estimator, tmp_path, X)[0], expected)
    assert np.isnan(run_onnx(estimator, tmp_path, X[:1])[1]).all()

    reconstruction, row = call_per_row(library.model_reconstruct, X[-1:], N_COLUMNS)[0][0], X[-1].copy()
    assert library.model_reconstruct(row, row) == 0
    np.testing.assert_array_equal(row, reconstruction)


@pytest.mark.parametrize(("n_hidden", "circular"), [(6, (0, 2)), (0, (1,))])
def test_circular_latent_variables_are_recovered_across_the_seam(n_hidden, circular, tmp_path):
    rng = np.random.default_rng(0)
    net = create_random_net(rng, 3, n_hidden, 16, circular=circular)
    net = dataclasses.replace(net, codebook=rng.uniform(-3.3, 3.3, (250, 3)))
    model = Reducer(Columns(16), Scaling(np.zeros(16), np.ones(16)), net, np.ones(3) / 3)
    expected = net.codebook + rng.normal(0, 0.05, net.codebook.shape)
    X = decode(net, expected)
    X[::2, :2] = np.nan
    assert (np.abs(expected[:, circular]) > np.pi).any()
    expected[:, circular] = (expected[:, circular] + np.pi) % (2 * np.pi) - np.pi
    assert_close(call_per_row(compile_model(model, tmp_path).model_transform, X, 3)[0], expected)
    latent, reconstruction = run_onnx(model, tmp_path, X)
    assert_close(latent, expected)
    assert_close(reconstruction, decode(net, expected))
