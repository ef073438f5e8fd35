"""RotatedPCA, tolerance to error, the paper's data sets and its demo."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from sklearn.compose import TransformedTargetRegressor
from sklearn.linear_model import LinearRegression
from sklearn.utils.estimator_checks import parametrize_with_checks

import itnet
from itnet import RotatedPCA, datasets, rotation_sensitivity, tolerance_to_error
from itnet.demo import rotation as demo
from itnet.runtime.surrogate.output_layer import PcaProjector
from itnet.training.surrogate import output_pca

ROTATION_45 = np.array([[1, -1], [1, 1]]) / 2**0.5


@pytest.fixture(scope="module")
def Y():
    rng = np.random.default_rng(0)
    return rng.laplace(size=(300, 5)) * (9, 5, 3, 2, 1) @ rng.normal(size=(5, 12)) + rng.normal(0, 100, 12)


@parametrize_with_checks([RotatedPCA()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("rotation", [None, "random", "optimized", np.eye(5)[::-1]])
def test_equations_4_and_5(Y, rotation):
    pca = RotatedPCA(5, rotation=rotation, margin=0.2).fit(Y)
    targets, matrix = pca.transform(Y), pca.output_matrix_
    np.testing.assert_allclose([targets.min(axis=0), targets.max(axis=0)], [[0.2] * 5, [0.8] * 5])
    np.testing.assert_allclose(pca.inverse_transform(targets), Y)
    np.testing.assert_allclose(targets @ matrix.T + pca.output_bias_, Y)
    np.testing.assert_allclose(matrix, (pca.rotation_ @ pca.components_).T / pca.scale_, atol=1e-10)
    np.testing.assert_allclose(matrix.T @ matrix, np.diag(pca.scale_**-2), atol=1e-6)
    np.testing.assert_allclose(np.abs(pca.components_), np.abs(np.linalg.svd(Y - Y.mean(0))[2][:5]), atol=1e-9)


@pytest.mark.parametrize("seed", range(12))
def test_all_components_invert_any_table(seed):
    rng = np.random.default_rng(seed)
    Y = rng.normal(size=rng.integers(2, 30, 2)) * 10.0 ** rng.integers(-9, 9)
    Y[:, 0], Y[:, -1] = 7.3, Y[:, 1]
    pca = RotatedPCA(rotation=[None, "random"][seed % 2]).fit(Y)
    targets = pca.transform(Y)
    assert 0.0999 < targets.min() <= targets.max() < 0.9001
    np.testing.assert_allclose(pca.inverse_transform(targets), Y, atol=1e-9 * Y.std(axis=0).max())
    assert (pca.inverse_transform(rng.random(targets.shape))[:, 0] == 7.3).all()


def test_range_covers_rows_outside_the_sample(monkeypatch):
    monkeypatch.setattr(output_pca, "SAMPLE_CELLS", 1)
    targets = RotatedPCA().fit_transform(np.random.default_rng(0).laplace(size=(9000, 3)))
    np.testing.assert_allclose([targets.min(axis=0), targets.max(axis=0)], [[0.1] * 3, [0.9] * 3])


def test_missing_values_are_recovered_from_the_other_outputs():
    rng = np.random.default_rng(0)
    Y = rng.normal(size=(200, 3)) @ rng.normal(size=(3, 40))
    incomplete = np.where(rng.random(Y.shape) < 0.15, np.nan, Y)
    incomplete[0] = np.nan
    pca = RotatedPCA(3).fit(incomplete)
    targets = pca.transform(incomplete)
    assert np.isnan(targets[0]).all()
    np.testing.assert_allclose(pca.inverse_transform(targets[1:]), Y[1:], atol=0.1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("n_outputs", "n_components"), [(7, 4), (60, 19), (21, 21)])
def test_scores_of_incomplete_rows_match_dense_solves(dtype, n_outputs, n_components):
    rng = np.random.default_rng(0)
    components = np.linalg.qr(rng.standard_normal((n_outputs, n_components)))[0].T
    variance, shape = np.geomspace(9, 1, n_components), (300, n_outputs)
    rows = np.where(rng.random(shape) < 0.3, np.nan, rng.standard_normal(shape)).astype(dtype, order="F")
    rows[0] = np.nan
    scores = PcaProjector(np.full(n_outputs, 0.5), components, variance, 0.1).compute_scores(rows)
    assert np.isnan(scores[0]).all()
    for row, actual in zip(rows[1:].astype(float), scores[1:]):
        part, prior = components[:, row == row], np.diag(0.1 / variance) * np.isnan(row).any()
        np.testing.assert_allclose(actual, np.linalg.solve(part @ part.T + prior, part @ (row[row == row] - 0.5)))


@pytest.mark.parametrize("outputs", [slice(None), 0])
def test_transformed_target_regressor(outputs):
    X = np.random.default_rng(0).normal(size=(50, 3))
    Y = (X @ np.arange(18.0).reshape(3, 6) ** 2)[:, outputs]
    model = TransformedTargetRegressor(LinearRegression(), transformer=RotatedPCA("auto")).fit(X, Y)
    np.testing.assert_allclose(model.predict(X), Y, atol=1e-7)


def test_model_file_and_names(Y, tmp_path):
    frame = pd.DataFrame(Y).add_prefix("y")
    pca = RotatedPCA(rotation=ROTATION_45).fit(frame)
    pca.save(tmp_path / "layer")
    np.testing.assert_array_equal(itnet.load(tmp_path / "layer").transform(frame), pca.transform(frame))
    layer = itnet.runtime.load(tmp_path / "layer")
    targets = layer.transform(frame.iloc[:, ::-1])
    np.testing.assert_allclose(targets, pca.transform(frame))
    assert list(layer.inverse_transform(targets)) == list(frame)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_components": 13}, "n_components=13 is more than 300 rows of 12 outputs"),
        ({"n_components": 3, "rotation": np.eye(2)}, "must be 3 x 3"),
        ({"rotation": np.ones((2, 2))}, "orthonormal"),
        ({"rotation": np.eye(13)}, "n_components=13"),
        ({"margin": 0.5}, "margin"),
    ],
)
def test_invalid_options_raise(Y, options, message):
    with pytest.raises(ValueError, match=message):
        RotatedPCA(**options).fit(Y)


def test_tolerance_is_equation_8(Y):
    pca, noise = RotatedPCA(3).fit(Y), np.random.default_rng(0).normal(0, 0.3, (len(Y), 3))
    perturbed = pca.inverse_transform(expit(noise + logit(pca.transform(Y))))
    expected = np.linalg.norm(perturbed - Y, axis=1).mean()
    assert tolerance_to_error(pca, Y, noise=noise) == pytest.approx(expected)
    assert tolerance_to_error((pca.output_matrix_, pca.output_bias_), Y, noise=0.3) == pytest.approx(expected)
    assert tolerance_to_error(RotatedPCA(5).fit(Y), Y, noise=0) == pytest.approx(0, abs=1e-9)
    with pytest.raises(ValueError, match="noise must"):
        tolerance_to_error(pca, Y, noise=noise[1:])
    with pytest.raises(ValueError, match="column 0 of Y holds NaN"):
        tolerance_to_error(pca, Y * np.nan)
    with pytest.raises(TypeError, match="fitted RotatedPCA"):
        tolerance_to_error(RotatedPCA(), Y)


def test_the_search_finds_the_best_angle_and_outperforms_random_rotations(Y):
    cross = datasets.rotation_sensitive()
    rotations = [[[np.cos(a), -np.sin(a)], [np.sin(a), np.cos(a)]] for a in np.radians(range(0, 90, 2))]
    actual, *scan = (tolerance_to_error(RotatedPCA(rotation=r).fit(cross), cross) for r in ["optimized", *rotations])
    assert actual < 1.03 * min(scan)
    others = [RotatedPCA(5, random_state=seed) for seed in range(20)] + [RotatedPCA(5, rotation=None)]
    best = tolerance_to_error(RotatedPCA(5, rotation="optimized").fit(Y), Y)
    assert best < min(tolerance_to_error(pca.fit(Y), Y) for pca in others)


def test_sensitivity_distinguishes_the_synthetic_sets():
    cross = datasets.rotation_sensitive()
    sensitivity = rotation_sensitivity(cross)
    assert sensitivity.sensitive
    assert sensitivity.unrotated == pytest.approx(
        tolerance_to_error(RotatedPCA(rotation=None).fit(cross), cross), rel=0.1
    )
    assert sensitivity.optimized < 0.8 * sensitivity.unrotated
    assert not rotation_sensitivity(datasets.rotation_insensitive()).sensitive


def test_every_sonar_input_affects_the_output():
    X, Y = datasets.sonar_reverberation(40)
    assert (X.shape, Y.shape) == ((40, 30), (40, 600))
    np.testing.assert_array_equal(datasets.sonar_reverberation(40)[1], Y)
    assert (Y[:, :50].mean(axis=1) > Y[:, -50:].mean(axis=1) + 5).all()
    for column, (name, ends) in enumerate(datasets.SONAR_INPUTS.items()):
        low, high = (datasets.sonar_levels(np.where(np.arange(30) == column, end, X)) for end in ends)
        assert np.abs(high - low).max() > 0.5, name
        if name == "source_level_db":  # 20 dB louder, as long as the echo is above the noise
            assert np.median((high - low)[:, :50]) == pytest.approx(20, abs=0.01)


def test_demo(tmp_path, capsys, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(demo, "QUICK", demo.ExperimentSize(100, 50, 10, 2))
    demo.run_demo(tmp_path / "figures")
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[4:7]] == ["none", "random", "optimized"]
    assert (tmp_path / "figures" / "rotation.png").stat().st_size > 10_000
