"""What the first paper claims, and what the default fit promises."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import add_missing_values, compute_numerical_jacobian, rms
from sklearn.datasets import make_blobs, make_s_curve, make_swiss_roll
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import NearestNeighbors

from itnet import ITNet, ITNetImputer, MaskedPCA
from itnet.datasets import air_heater
from itnet.training.loop import DivergenceError

X, TEST = air_heater(1000), air_heater(500, random_state=1)
PAPER = {"regularization": 0, "robust": False}


def compute_error(model, rows=TEST):
    return rms((model.reconstruct(rows) - rows) / np.ptp(X, axis=0))


@pytest.fixture(scope="module")
def net():
    return ITNet(3, 11).fit(X)


@pytest.fixture(scope="module")
def pca():
    return MaskedPCA(3).fit(X)


@pytest.mark.parametrize(
    "model",
    [MaskedPCA(3, scaling=None)]
    + [ITNet(3, 0, scaling=None, init="random", solver=solver, tol=1e-7, **PAPER) for solver in ("lm", "lbfgs")],
)
def test_the_linear_net_is_pca(model):
    reference = PCA(3).fit(X)
    assert_allclose(model.fit(X).transform(TEST), reference.transform(TEST), atol=0.2)
    assert_allclose(model.explained_variance_ratio_, reference.explained_variance_ratio_, atol=1e-4)


def test_sensor_replacement_is_equations_16_to_18(pca):
    row = TEST[:1].copy()
    row[0, 15:20] = np.nan
    scaled, observed, loadings = (row[0] - X.mean(axis=0)) / X.std(axis=0), ~np.isnan(row[0]), pca.components_.T
    scores = scaled[observed] @ loadings[observed] @ np.linalg.inv(loadings[observed].T @ loadings[observed])
    expected = loadings @ scores * X.std(axis=0) + X.mean(axis=0)
    assert_allclose(pca.impute(row, method="projection")[0, 15:20], expected[15:20], rtol=1e-5)


def test_alternating_least_squares_recovers_a_low_rank_table():
    rng = np.random.default_rng(0)
    table = rng.standard_normal((200, 2)) @ rng.standard_normal((2, 15)) + 5
    incomplete = add_missing_values(table, 0.3)
    assert_allclose(MaskedPCA(2).fit(incomplete).impute(incomplete, method="projection"), table, atol=1e-3)


def test_residuals_are_orthogonal_to_the_manifold(net):
    """Eq. 9, in scaled units and over each row's observed values."""
    rows, scale = add_missing_values(TEST, 0.1), X.std(axis=0)
    residuals = np.nan_to_num(net.reconstruct(rows) - rows) / scale
    jacobian = net.jacobian(net.transform(rows)) / scale[:, None]
    cosines = np.einsum("pk,pki->pi", residuals, jacobian) / np.linalg.norm(jacobian, axis=1)
    assert np.abs(cosines / np.linalg.norm(residuals, axis=1)[:, None]).max() < 2e-3


def test_jacobian_is_in_the_users_units(net):
    latent = net.transform(TEST[:5])
    expected = compute_numerical_jacobian(lambda shift: net.inverse_transform(latent + shift), np.zeros(3), step=0.02)
    assert_allclose(net.jacobian(latent), expected, atol=0.02)


def test_the_papers_margins_over_pca(net, pca):
    assert compute_error(pca) > 4.9 * compute_error(net)
    assert compute_error(pca) > 4.8 * compute_error(ITNet(3, 11).fit(add_missing_values(X, 0.3)))
    missing = TEST.copy()
    missing[:, 15:20] = np.nan
    linear, curved = (rms((m.impute(missing, method="projection") - TEST) / np.ptp(X, axis=0)) for m in (pca, net))
    assert linear > 4 * curved


@pytest.mark.parametrize("solver", ["gradient", "rprop", "lbfgs", "lm"])
def test_every_solver_beats_pca_on_incomplete_weighted_rows(solver, pca):
    weights = np.random.default_rng(0).uniform(0.5, 2, len(X))
    iterations = 8 if solver == "lm" else 800
    model = ITNet(3, 11, solver=solver, max_iter=iterations, tol=0).fit(
        add_missing_values(X, 0.2), sample_weight=weights
    )
    assert (model.n_iter_, model.report_.stop_reason, model.report_.solver) == (iterations, "max_iter", solver)
    assert model.report_.loss[-1] < model.report_.loss[0]
    assert compute_error(model) < 0.6 * compute_error(pca)


@pytest.mark.parametrize(
    "options",
    [
        {"input_activation": "sigmoid"},
        {"output_activation": "sigmoid", "scaling": "range"},
        {"input_activation": "sigmoid", "output_activation": "sigmoid", "solver": "lbfgs", "max_iter": 800},
        {"init": "random", "n_init": 3, **PAPER},
        {"init": "graph"},
        {"init": PCA(3).fit_transform(X), "scaling": None},
    ],
)
def test_activations_and_initializations(options, pca):
    assert compute_error(ITNet(3, 11, **options).fit(X)) < 0.5 * compute_error(pca)


def test_divergence_is_an_error():
    with pytest.raises(DivergenceError, match="learning_rate"):
        ITNet(3, 11, solver="gradient", learning_rate=1e3).fit(X)


def test_a_callback_follows_and_stops_the_fit(capsys):
    reports = []
    model = ITNet(
        3, 11, solver="rprop", verbose=1, callback=lambda progress: reports.append(progress) or progress.iteration == 7
    ).fit(X)
    assert [progress.loss for progress in reports if progress.iteration] == model.report_.loss
    assert (model.n_iter_, model.report_.stop_reason) == (7, "callback")
    assert "train" in capsys.readouterr().err


@pytest.mark.parametrize(("sizes", "n_rows"), [((3, 11), 3000), ((), 600)])
def test_the_thread_count_does_not_change_the_fit(sizes, n_rows):
    one, three = (ITNet(*sizes, n_threads=threads).fit(air_heater(n_rows)) for threads in (1, 3))
    assert_array_equal(one.size_curve_, three.size_curve_)
    assert_array_equal(one.model_.net.weights, three.model_.net.weights)


def make_helix(rows, seed):
    rng = np.random.default_rng(seed)
    angle = rng.uniform(0, 4 * np.pi, rows)
    return np.c_[np.cos(angle), np.sin(angle), angle / (2 * np.pi)] + 0.03 * rng.standard_normal((rows, 3))


@pytest.mark.parametrize("seed", range(2))
def test_curled_manifolds_reach_the_noise_floor(seed):
    curve = ITNet(1, random_state=seed).fit(add_missing_values(make_helix(1000, seed), 0.1 * seed))
    assert rms(curve.reconstruct(make_helix(500, 9)) - make_helix(500, 9)) < 1.2 * 0.03 * np.sqrt(2 / 3)
    roll, held_out = np.split(make_swiss_roll(2000, noise=0.2, random_state=seed)[0], [1500])
    assert rms(ITNet(2, random_state=seed).fit(roll).reconstruct(held_out) - held_out) < 1.2 * 0.2 * np.sqrt(1 / 3)


def test_separate_clusters_stay_separate():
    rows, labels = make_blobs(600, 12, centers=9, random_state=0)
    nearest = NearestNeighbors(n_neighbors=1).fit(ITNet(2).fit_transform(rows)).kneighbors()[1][:, 0]
    assert_array_equal(labels[nearest], labels)


@pytest.mark.parametrize("seed", range(2))
def test_regimes_of_unequal_size_are_separated_and_each_is_unfolded(seed):
    rng, sizes = np.random.default_rng(seed), [450, 130, 50, 20]
    labels, states = np.repeat(range(4), sizes), rng.uniform(-1, 1, (sum(sizes), 2))
    features = np.c_[np.ones(len(states)), states, 0.3 * states**2]
    rows = np.einsum("pi,pik->pk", features, rng.standard_normal((4, 5, 12))[labels])
    rows += 0.05 * rng.standard_normal(rows.shape)
    model = ITNet(2, random_state=seed).fit(rows)
    nearest = NearestNeighbors(n_neighbors=1).fit(model.transform(rows)).kneighbors()[1][:, 0]
    assert np.count_nonzero(labels[nearest] != labels) <= 3
    assert rms(model.reconstruct(rows) - rows) < 1.4 * 0.05


@pytest.mark.parametrize("solver", ["rprop", "lbfgs"])
def test_training_in_the_principal_subspace_loses_nothing(solver):
    incomplete = X.copy()
    incomplete[0, 0] = np.nan  # which makes the solver use all outputs
    in_subspace, in_full = (ITNet(3, 11, solver=solver, max_iter=300, tol=0).fit(rows) for rows in (X, incomplete))
    assert compute_error(in_subspace) < 1.15 * compute_error(in_full)


@pytest.mark.parametrize("size", [4, 15, 1e30])
def test_outliers_are_masked_and_reported(size, net):
    rng = np.random.default_rng(0)
    spikes = rng.random(X.shape) < 0.01
    model = ITNet(3, 11).fit(X + spikes * rng.choice([-size, size], X.shape) * X.std(axis=0))
    assert compute_error(model) < 1.2 * compute_error(net)
    assert spikes[tuple(model.wild_cells_.T)].sum() >= 0.98 * max(spikes.sum(), len(model.wild_cells_))
    assert len(net.wild_cells_) == 0


@pytest.mark.parametrize("fraction", [0.03, 0.08])
def test_frequent_spikes_do_not_mislead_the_sizes(fraction, net):
    rng = np.random.default_rng(0)
    spikes = (rng.random(X.shape) < fraction) * rng.choice([-1, 1], X.shape) * rng.uniform(3, 8, X.shape)
    model = ITNet().fit(X + spikes * X.std(axis=0))
    assert model.n_components_ == 3
    assert compute_error(model) < 1.5 * compute_error(net)


def test_outliers_are_masked_beside_empty_rows(net):
    training = X + 3 * X.std(axis=0) * (np.random.default_rng(0).random(X.shape) < 0.002)
    training[::50] = np.nan
    assert compute_error(ITNet(3, 11).fit(training)) < 1.1 * compute_error(net)


def test_a_spiky_sensor_does_not_bias_later_projections(net):
    training, later = X.copy(), TEST.copy()
    training[[100, 600], 8] = later[:, 8] = 5000
    model = ITNet(3, 11).fit(training)
    assert compute_error(model) < 1.05 * compute_error(net)
    assert rms(model.reconstruct(later) - TEST) < 0.1 * rms(net.reconstruct(later) - TEST)


def test_a_rare_state_is_learned_and_not_masked():
    rng = np.random.default_rng(0)
    training = air_heater(20_000)
    idle = X.mean(axis=0) + X.std(axis=0) * (2 * rng.standard_normal(44) + 0.02 * rng.standard_normal((30, 44)))
    training[700:715] = idle[:15]
    model = ITNet(3, 16).fit(training)
    assert compute_error(model, idle[15:]) < 2 * compute_error(model)


def test_auto_finds_the_number_of_operating_variables(net):
    model = ITNet("auto").fit(X)
    assert model.n_components_ == 3
    assert {1, 2, 3, 4} <= set(model.size_curve_[:, 0])
    assert compute_error(model) < 1.02 * compute_error(net)


def test_auto_handles_few_sensors_and_an_unrelated_one():
    assert ITNet().fit(make_swiss_roll(1000, noise=0.1, random_state=0)[0]).n_components_ == 2
    assert ITNet().fit(make_helix(600, 0)).n_components_ == 1
    assert ITNet(n_hidden=16).fit(np.c_[X[:, ::3], np.random.default_rng(0).random(len(X))]).n_components_ >= 3


@pytest.mark.parametrize(("rows", "value"), [(slice(200, 500), -999), (slice(None, None, 12), -400)])
def test_sentinels_and_frequent_dropouts_are_masked(rows, value, net):
    training = X.copy()
    training[rows, 3] = value
    model = ITNet(3, 11).fit(training)
    assert model.wild_cells_.tolist() == np.argwhere(training == value).tolist()
    assert compute_error(model) < 1.1 * compute_error(net)


def test_a_far_row_is_projected_near_the_training_data(net):
    far = X.mean(axis=0) + 50 * X.std(axis=0) * np.random.default_rng(0).standard_normal((20, 44))
    assert (np.abs(net.transform(far)) < 1.5 * np.ptp(net.embedding_, axis=0)).all()


def test_too_many_hidden_units_do_no_harm():
    assert compute_error(ITNet(3, 40).fit(X[:200])) < 1.1 * compute_error(ITNet(3, 11).fit(X[:200]))


def test_score_does_not_favour_the_largest_model():
    assert GridSearchCV(ITNet(n_hidden=16), {"n_components": [2, 3, 9]}, cv=2).fit(X).best_params_["n_components"] == 3


def test_warm_start_updates_a_model_with_new_data(net):
    model = ITNet(3, 11, warm_start=True).fit(X[X[:, 0] < np.median(X[:, 0])])
    stale = compute_error(model)
    assert compute_error(model.fit(X)) < min(0.7 * stale, 1.1 * compute_error(net))
    assert model.report_.start == "warm"
    with pytest.raises(ValueError, match="warm_start needs the columns"):
        model.fit(X[:, :10])
    with pytest.raises(ValueError, match="n_hidden=11"):
        model.set_params(n_hidden=12).fit(X)


def test_a_large_sample_replaces_training_on_all_rows():
    rows = air_heater(60_000)
    sampled, trained = ITNet(3, 11).fit(rows), ITNet(3, 11, tol=0, max_iter=2).fit(rows)
    assert (sampled.n_iter_, sampled.report_.stop_reason, trained.n_iter_) == (1, "converged", 2)
    assert compute_error(sampled) < 1.02 * compute_error(trained)
    assert_allclose(sampled.embedding_[:500], sampled.transform(rows[:500]), atol=0.02 * sampled.embedding_.std())


@pytest.mark.parametrize("model", [ITNet(), MaskedPCA(), ITNetImputer()])
def test_too_many_values_are_refused_before_any_pass(model):
    with pytest.raises(ValueError, match=r"the limit is 1e\+11 values"):
        model.fit(np.broadcast_to(1, (10**10, 44)))


@pytest.mark.parametrize("seed", [11, 12])
def test_auto_keeps_the_embedding_of_a_curled_manifold(seed):
    rows, held_out = np.split(make_s_curve(1700, noise=0.03, random_state=seed)[0], [1200])
    assert rms(ITNet(random_state=seed).fit(rows).reconstruct(held_out) - held_out) < 0.035
