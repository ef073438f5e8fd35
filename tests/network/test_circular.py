"""Circular components: closed curves, cylinders and tori."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import add_missing_values, rms

import itnet
from itnet import ITNet

NOISE = 0.05


def generate_cycle(seed, n_rows=2500, second=None):
    """Return the clean and the noisy rows of a closed curve in ten sensors, its phase, and a second variable."""
    rng = np.random.default_rng(seed)
    phase, other, harmonics = *rng.uniform(-np.pi, np.pi, (2, n_rows)), np.arange(1, 4)
    features = [np.cos(phase[:, None] * harmonics) / harmonics, np.sin(phase[:, None] * harmonics) / harmonics]
    features += {None: [], "linear": [other / 3], "circular": [0.7 * np.cos(other), 0.7 * np.sin(other)]}[second]
    features = np.column_stack(features)
    clean = features @ rng.standard_normal((features.shape[1], 10))
    clean /= clean.std(axis=0)
    return clean, clean + NOISE * rng.standard_normal(clean.shape), phase, other


def compute_phase_agreement(actual, expected):
    return max(abs(np.exp(1j * (actual - sign * expected)).mean()) for sign in (1, -1))


@pytest.mark.parametrize(("seed", "missing_fraction"), [(0, 0), (1, 0), (3, 0.2)])
def test_one_component_reconstructs_a_closed_curve_near_the_noise_floor(seed, missing_fraction):
    clean, noisy, phase, _ = generate_cycle(seed)
    model = ITNet(1, circular_components=[0], random_state=seed).fit(add_missing_values(noisy[:2000], missing_fraction))
    assert rms(model.reconstruct(noisy[2000:]) - clean[2000:]) < 0.36 * NOISE
    for angles in (model.transform(add_missing_values(noisy[:2000], 0.2)), model.embedding_):
        assert np.abs(angles).max() <= np.pi + 1e-6
        assert compute_phase_agreement(angles[:, 0], phase[:2000]) > 0.9
    assert_allclose(*model.inverse_transform([[-np.pi], [np.pi]]), atol=1e-12)
    assert rms((model.impute(add_missing_values(noisy, 0.2)) - clean)[2000:]) < 1.1 * NOISE


@pytest.mark.parametrize(("n_components", "index"), [(2, 1), ("auto", 0)])
def test_an_angle_works_beside_an_ordinary_component(n_components, index):
    clean, noisy, phase, other = generate_cycle(0, 1000, "linear")
    model = ITNet(n_components, circular_components=[index]).fit(noisy)
    latent = model.transform(noisy)
    assert rms(model.reconstruct(noisy) - clean) < 0.55 * NOISE
    assert compute_phase_agreement(latent[:, index], phase) > 0.9
    assert abs(np.corrcoef(latent[:, 1 - index], other)[0, 1]) > 0.8


def test_a_torus_survives_saving_and_updating(tmp_path):
    clean, noisy, _, _ = generate_cycle(0, 1500, "circular")
    model = ITNet(2, circular_components=(1, 0)).fit(noisy[:1000])
    model.save(tmp_path / "model")
    loaded, latent = itnet.load(tmp_path / "model"), model.transform(noisy)
    assert_array_equal(loaded.transform(noisy), latent)
    assert rms(loaded.partial_fit(noisy[1000:]).reconstruct(noisy) - clean) < 0.55 * NOISE
    assert rms(np.sin(loaded.transform(noisy) - latent)) < 0.05


@pytest.mark.parametrize("solver", ["lbfgs", "rprop", "gradient", "lm"])
def test_every_solver_fits_a_circle(solver):
    phase = np.random.default_rng(0).uniform(0, 2 * np.pi, 300)
    rows = np.c_[np.cos(phase), np.sin(phase), np.cos(phase + 1)]
    model = ITNet(1, 0, circular_components=[0], solver=solver, max_iter=300).fit(rows)
    assert rms(model.reconstruct(rows) - rows) < 0.02


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"circular_components": [2]}, "index 2, but n_components is 2"),
        ({"circular_components": [-1]}, "must list component indices"),
        ({"circular_components": [True, False]}, "must list component indices"),
        ({"circular_components": [0], "input_activation": "sigmoid"}, "requires input_activation='linear'"),
    ],
)
def test_invalid_circular_components_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        ITNet(2, **options).fit(generate_cycle(0, 100)[1])
