"""The contract of `impute`, for ITNet, MaskedPCA and ITNetImputer."""

import pickle
from functools import cache, partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import add_missing_values

import itnet
from itnet import ITNet, ITNetImputer, MaskedPCA
from itnet.datasets import air_heater
from itnet.training.imputation import cleaning

ESTIMATOR_CLASSES = [ITNet, MaskedPCA, ITNetImputer]
for_each_estimator = pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)


def mask_cells(rows, fraction=0.15, seed=0):
    return np.where(np.random.default_rng(seed).random(rows.shape) < fraction, np.nan, rows)


def compute_rmse(imputed, X_true, X_missing):
    return np.sqrt(np.mean(((imputed - X_true) / X_true.std(axis=0))[np.isnan(X_missing)] ** 2))


def compute_coverage(model, X_true, X_missing):
    imputed, std = model.impute(X_missing, return_std=True)
    return np.mean((np.abs(imputed - X_true) <= 1.96 * std)[np.isnan(X_missing)])


def compute_conditional_mean(rows, mean, covariance):
    imputed = rows.copy()
    for row, missing in zip(imputed, np.isnan(rows)):
        solved = np.linalg.solve(covariance[~missing][:, ~missing], (row - mean)[~missing])
        row[missing] = mean[missing] + covariance[missing][:, ~missing] @ solved
    return imputed


def make_linear_data(n_rows, n_features=12, rank=5, seed=0):
    """Return rows and their true covariance. The features' noise levels span a factor of 100."""
    rng = np.random.default_rng(seed)
    loadings, noise = rng.normal(size=(rank, n_features)), np.geomspace(0.01, 1, n_features)
    rows = rng.normal(size=(n_rows, rank)) @ loadings + noise * rng.normal(size=(n_rows, n_features))
    return rows, loadings.T @ loadings + np.diag(noise**2)


@cache
def fit_heater_data(estimator_class):
    return estimator_class().fit(air_heater(2000)[:1500])


@cache
def fit_linear_data(estimator_class, training_missing_fraction):
    """Fit the first 2,000 of 3,000 rows, once for all tests."""
    return estimator_class().fit(mask_cells(make_linear_data(3000)[0][:2000], training_missing_fraction, seed=1))


@pytest.fixture(scope="module")
def heater():
    rows = air_heater(2000)
    return rows[:1500], rows[1500:], mask_cells(rows[1500:])


@pytest.fixture(scope="module", params=ESTIMATOR_CLASSES)
def model(request):
    return fit_heater_data(request.param)


@for_each_estimator
@pytest.mark.parametrize("training_missing_fraction", [0, 0.3])
def test_linear_data_gets_the_true_conditional_mean(estimator_class, training_missing_fraction):
    rows, covariance = make_linear_data(3000)
    X_true, X_missing = rows[2000:], mask_cells(rows[2000:])
    fitted = fit_linear_data(estimator_class, training_missing_fraction)
    optimal_rmse = compute_rmse(compute_conditional_mean(X_missing, np.zeros(12), covariance), X_true, X_missing)
    assert compute_rmse(fitted.impute(X_missing), X_true, X_missing) < 1.03 * optimal_rmse
    assert 0.92 < compute_coverage(fitted, X_true, X_missing) < 0.975


def test_nonlinear_data_beats_the_linear_estimate_with_calibrated_std(model, heater):
    X_train, X_true, X_missing = heater
    linear = compute_conditional_mean(X_missing, X_train.mean(axis=0), np.cov(X_train.T))
    margin = 0.97 if isinstance(model, MaskedPCA) else 0.87
    assert compute_rmse(model.impute(X_missing), X_true, X_missing) < margin * compute_rmse(linear, X_true, X_missing)
    assert 0.92 < compute_coverage(model, X_true, X_missing) < 0.975


@pytest.mark.parametrize("estimator_class", [ITNet, ITNetImputer])
def test_clusters_with_opposite_correlations_are_separated(estimator_class):
    rng = np.random.default_rng(0)
    cluster, factors = rng.integers(2, size=(2500, 1)) * 2 - 1, rng.normal(size=(2500, 4))
    rows = np.hstack([factors, cluster * factors, np.repeat(3.0 * cluster, 3, axis=1)])
    rows += 0.05 * rng.normal(size=rows.shape)
    X_missing = rows[2000:].copy()
    X_missing[:, 4] = np.nan
    assert (
        compute_rmse(estimator_class().fit(rows[:2000]).impute(X_missing), rows[2000:], X_missing) < 0.3
    )  # a linear model gets 1


@for_each_estimator
def test_products_of_skewed_features_are_learned_and_linear_balances_stay_exact(estimator_class):
    rng = np.random.default_rng(0)
    logs = 0.4 * rng.normal(size=(1500, 3)) @ rng.normal(size=(3, 10)) + 0.03 * rng.normal(size=(1500, 10))
    flows = np.exp(0.8 * rng.normal(size=(1500, 3)))
    rows = np.column_stack([np.exp(logs), flows, flows.sum(axis=1) + 0.003 * rng.normal(size=1500)])
    X_train, X_true, X_missing = rows[:1000], rows[1000:], rows[1000:].copy()
    X_missing[:, :10], X_missing[:, 10] = mask_cells(X_true[:, :10]), np.nan
    imputed, linear = (
        estimator_class(3).fit(X_train).impute(X_missing),
        compute_conditional_mean(X_missing, X_train.mean(axis=0), np.cov(X_train.T)),
    )
    model_rmse, linear_rmse = (
        compute_rmse(estimates[:, :10], X_true[:, :10], X_missing[:, :10]) for estimates in (imputed, linear)
    )
    assert model_rmse < 0.7 * linear_rmse
    assert np.median(np.abs(imputed - X_true)[:, 10]) < 0.005


@for_each_estimator
def test_correlated_tail_values_are_learned_but_coincident_spikes_are_not(estimator_class):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(2000, 2)) @ rng.normal(size=(2, 12)) + 0.3 * rng.normal(size=(2000, 12))
    std = rows.std(axis=0)
    event, spike = np.zeros((2, 12))
    event[:2], spike[2:4] = 30 * std[:2], 30 * std[2:4]
    rows[500:503] += event * [[0.7], [1], [1.2]]
    rows[900] += spike
    rows[rng.choice(2000, 40), rng.integers(2, 12, 40)] += 30 * std.mean()
    X_missing = np.array([event, spike])
    X_missing[0, 1] = X_missing[1, 3] = np.nan
    imputed = estimator_class(2).fit(rows).impute(X_missing) / std
    assert 15 < imputed[0, 1] < 40 and abs(imputed[1, 3]) < 1


@for_each_estimator
@pytest.mark.parametrize("sentinel", [-999, -12345])
def test_sentinel_values_do_not_propagate_to_estimates(estimator_class, sentinel):
    rng = np.random.default_rng(0)
    rows = 50 + rng.normal(size=(2000, 2)) @ rng.normal(size=(2, 12)) + 0.3 * rng.normal(size=(2000, 12))
    X_missing = np.r_[[sentinel] * 3, np.nan, rows[0, 4:]]
    rows[500:505, :4] = rows[900:903, :4] = sentinel
    assert estimator_class(2).fit(rows).impute([X_missing])[0, 3] == pytest.approx(rows[0, 3], abs=5)


def test_rows_are_imputed_independently_in_any_memory_layout():
    rows = make_linear_data(500, 5, 2)[0]
    fitted, X_missing = ITNetImputer(2, 4).fit(rows), mask_cells(rows, 0.05)
    long = np.tile(X_missing, (250, 2))[::-1, :5]
    long[[110_000, 120_000]] = np.nan
    with pytest.warns(UserWarning, match="2 row.* the first is row 110000"):
        imputed = fitted.impute(long, out=np.empty(long.shape, order="F"))
    assert_array_equal(imputed[-500:], fitted.impute(X_missing)[::-1])


def test_observed_values_and_the_input_are_unchanged(model, heater):
    for dtype in (np.float64, np.float32):
        X_missing = np.asfortranarray(heater[2].astype(dtype))
        X_missing[0, :2] = -0.0, 1e30
        X_missing.flags.writeable = False
        imputed, std = model.impute(X_missing, return_std=True)
        observed = ~np.isnan(X_missing)
        assert imputed.dtype == std.dtype == dtype
        assert imputed[observed].tobytes() == X_missing[observed].tobytes()
        assert np.isfinite(imputed).all() and (std[~observed] > 0).all() and (std[observed] == 0).all()


def test_result_is_independent_of_batch_and_thread_count(model, heater):
    X_missing = np.tile(heater[2], (4, 1))
    X_missing[3, 5] = 9999
    batched = np.array(model.model_.impute(X_missing, return_std=True, n_threads=2))
    assert_array_equal(model.model_.impute(X_missing, return_std=True, n_threads=1), batched)
    for row in [*range(12), 1999]:
        assert_array_equal(model.impute(X_missing[[row]], return_std=True), batched[:, [row]])


@pytest.mark.parametrize("size", [4, 50, 1e6, 1e300])
@pytest.mark.parametrize("count", [1, 3])
def test_outliers_do_not_bias_other_estimates(model, heater, size, count):
    X_train, X_true, X_missing = heater
    rng, corrupted = np.random.default_rng(1), X_missing.copy()
    for row in corrupted:
        outlier_columns = rng.choice(np.flatnonzero(~np.isnan(row)), count, replace=False)
        row[outlier_columns] += size * X_train.std(axis=0)[outlier_columns] * rng.choice([-1, 1], count)
    assert compute_rmse(model.impute(corrupted), X_true, X_missing) < 1.1 * compute_rmse(
        model.impute(X_missing), X_true, X_missing
    )


@for_each_estimator
def test_outlier_does_not_propagate_to_a_missing_collinear_feature(estimator_class):
    rows = make_linear_data(1000)[0]
    rows[:, 1] = rows[:, 0] + np.random.default_rng(1).normal(0, 0.01, 1000)
    X_missing = rows[:50].copy()
    X_missing[:, 0], X_missing[:, 1] = np.nan, 30 * rows[:, 1].std()
    fitted = estimator_class().fit(rows)
    assert_array_equal(fitted.impute(X_missing)[:, 0], fitted.impute(np.where(X_missing > 40, np.nan, X_missing))[:, 0])


@for_each_estimator
def test_row_that_is_extreme_in_every_feature_is_not_masked(estimator_class):
    rows, covariance = make_linear_data(3000)
    X_true = 5 * rows[:300]
    X_missing = mask_cells(X_true)
    optimal_rmse = compute_rmse(compute_conditional_mean(X_missing, np.zeros(12), covariance), X_true, X_missing)
    assert compute_rmse(fit_linear_data(estimator_class, 0).impute(X_missing), X_true, X_missing) < 1.5 * optimal_rmse


def test_fit_is_robust_to_training_spikes(model, heater):
    X_train, X_true, X_missing = heater
    rng = np.random.default_rng(2)
    spikes = (rng.random(X_train.shape) < 0.01) * rng.choice([-1e3, -10, 10, 1e5], X_train.shape)
    contaminated = type(model)().fit(X_train + spikes * X_train.std(axis=0))
    assert compute_rmse(contaminated.impute(X_missing), X_true, X_missing) < 1.25 * compute_rmse(
        model.impute(X_missing), X_true, X_missing
    )


def compute_derivatives(fitted, X_missing, direction, step):
    return ((fitted.impute(X_missing + step * direction) - fitted.impute(X_missing)) / step)[np.isnan(X_missing)]


def check_derivatives(fitted, X_missing, direction):
    """SciPy's default step must agree with a central difference over a step that no rounding affects."""
    tiny = compute_derivatives(fitted, X_missing, direction, 1e-8)
    large = (
        compute_derivatives(fitted, X_missing, direction, 1e-2)
        + compute_derivatives(fitted, X_missing, direction, -1e-2)
    ) / 2
    assert np.quantile(np.abs(tiny - large), 0.95) < 0.05 * large.std()


def test_small_finite_differences_give_the_derivative(model, heater):
    _, X_true, X_missing = heater
    check_derivatives(model, X_missing[:100], (X_true[200:300] - X_true[100:200]) * 0.5)


@pytest.mark.parametrize("estimator_class", [ITNet, MaskedPCA])
def test_small_finite_differences_pass_between_sensor_groups(estimator_class, monkeypatch):
    monkeypatch.setattr(cleaning, "MAX_SINGLE_GROUP_SIZE", 8)
    monkeypatch.setattr(cleaning, "MAX_GROUP_SIZE", 8)
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(700, 3)) @ rng.normal(size=(3, 24)) + 0.05 * rng.normal(size=(700, 24))
    fitted, X_missing = estimator_class(3).fit(rows[:600]), rows[600:].copy()
    noise = fitted.model_.noise
    X_missing[:, noise.non_constant_columns[: len(noise.sensor_groups[0])]] = np.nan
    check_derivatives(fitted, X_missing, rows[:100] * 0.5)


def test_std_increases_for_sparse_and_atypical_rows(model, heater):
    X_train, X_true, _ = heater
    typical, sparse = X_true.copy(), np.full_like(X_true, np.nan)
    typical[:, 0], sparse[:, 30] = np.nan, X_true[:, 30]
    atypical = typical + 0.2 * X_train.std(axis=0) * np.random.default_rng(0).normal(size=X_true.shape)
    median_stds = [np.median(model.impute(rows, return_std=True)[1][:, 0]) for rows in (typical, sparse, atypical)]
    assert median_stds[1] > 3 * median_stds[0] and median_stds[2] > 2 * median_stds[0]


@pytest.mark.parametrize("fraction", [0.03, 0.5, 0.9])
def test_std_is_calibrated_for_any_missing_fraction(model, heater, fraction):
    X_missing = mask_cells(heater[1], fraction)
    non_empty = ~np.isnan(X_missing).all(axis=1)
    assert 0.88 < compute_coverage(model, heater[1][non_empty], X_missing[non_empty]) < 0.99


@for_each_estimator
def test_replaceability_ranks_collinear_above_independent_features_and_predicts_rmse(estimator_class):
    rng = np.random.default_rng(0)
    rows = make_linear_data(3000)[0]
    rows[:, 0] = rng.normal(size=3000)
    rows[:, 1], rows[:, 2] = rows[:, 0] + rng.normal(0, 0.05, 3000), rng.normal(0, 7, 3000)
    fitted = estimator_class().fit(rows)
    assert fitted.replaceability_[0] > 0.99 and fitted.replaceability_[2] < 0.2
    assert_allclose(fitted.replacement_rmse_[[0, 2]], [0.05, 7], rtol=0.25)


def test_invalid_impute_arguments_raise_descriptive_errors(heater):
    pca, X_missing = fit_heater_data(MaskedPCA), heater[2].copy()
    with pytest.raises(ValueError, match="method must be"):
        pca.impute(X_missing, method="mean")
    with pytest.raises(ValueError, match="no error bars"):
        pca.impute(X_missing, method="projection", return_std=True)
    X_missing[7, 3] = np.inf
    with pytest.raises(ValueError, match="column 3 holds infinity in row 7"):
        pca.impute(X_missing)


@pytest.mark.parametrize("estimator_class", [ITNet, MaskedPCA])
def test_constant_empty_and_duplicate_columns(estimator_class):
    rows = make_linear_data(500)[0]
    rows[:, 2], rows[:, 5], rows[:, 7] = 4.25, np.nan, rows[:, 11]
    with pytest.warns(UserWarning, match="column 5"):
        fitted = estimator_class().fit(rows)
    X_missing = rows[:20].copy()
    X_missing[:, [2, 7]], X_missing[0] = np.nan, np.nan
    imputed, std = fitted.impute(X_missing, return_std=True)
    assert np.isnan(imputed[0]).all() and np.isnan(std[0]).all()
    assert np.isnan(imputed[:, 5]).all() and np.isnan(std[:, 5]).all() and np.isnan(fitted.replaceability_[5])
    assert (imputed[1:, 2] == 4.25).all()
    assert_allclose(imputed[1:, 7], rows[1:20, 7], atol=0.02)


def test_result_is_invariant_to_units():
    rows = make_linear_data(600)[0]
    scale, offset = np.geomspace(1e-9, 1e9, 12), np.geomspace(1e-3, 1e15, 12)
    original = MaskedPCA(scaling="range").fit(rows).impute(mask_cells(rows), return_std=True)
    rescaled = (
        MaskedPCA(scaling="range").fit(rows * scale + offset).impute(mask_cells(rows) * scale + offset, return_std=True)
    )
    assert_allclose((rescaled[0] - offset) / scale, original[0], atol=1e-4)
    assert_allclose(rescaled[1] / scale, original[1], atol=1e-4)


def test_zero_weight_rows_are_ignored():
    good, other = make_linear_data(600)[0], make_linear_data(600, seed=1)[0]
    weighted = MaskedPCA().fit(np.vstack([good, other]), sample_weight=np.repeat([1, 0], 600))
    assert_allclose(weighted.impute(mask_cells(good)), MaskedPCA().fit(good).impute(mask_cells(good)))


@pytest.mark.parametrize(("n_rows", "n_features"), [(5, 6), (30, 60), (150, 600)])
def test_more_features_than_rows(n_rows, n_features):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(n_rows + 100, 2)) @ rng.normal(size=(2, n_features))
    rows += 0.05 * rng.normal(size=rows.shape)
    X_true, X_missing = rows[n_rows:], mask_cells(rows[n_rows:])
    X_missing[:20, : n_features // 2] = np.nan
    fitted = MaskedPCA(2).fit(mask_cells(rows[:n_rows], 0.05, seed=1))
    projected = compute_rmse(np.nan_to_num(fitted.impute(X_missing, method="projection")), X_true, X_missing)
    assert compute_rmse(fitted.impute(X_missing), X_true, X_missing) < (1.15 if n_rows > 5 else 3) * projected
    assert compute_coverage(fitted, X_true, X_missing) > (0.88 if n_rows > 5 else 0.7)


def test_collinear_features_share_a_sensor_group():
    rng = np.random.default_rng(0)
    rows = np.tile(rng.normal(size=(900, 150)), 2) + 0.05 * rng.normal(size=(900, 300))
    X_missing = rows[800:].copy()
    X_missing[:, :150] = np.nan
    fitted = MaskedPCA().fit(rows[:800])
    assert len(fitted.model_.noise.sensor_groups) > 1
    assert compute_rmse(fitted.impute(X_missing), rows[800:], X_missing) < 0.1


def test_saved_and_pickled_models_give_identical_results(model, heater, tmp_path):
    model.save(tmp_path / "model")
    expected = model.impute(heater[2], return_std=True)
    for copy in (
        itnet.load(tmp_path / "model"),
        itnet.runtime.load(tmp_path / "model"),
        pickle.loads(pickle.dumps(model)),
    ):
        assert_array_equal(copy.impute(heater[2], return_std=True), expected)


def test_fit_is_independent_of_thread_count(heater):
    serial, parallel = (MaskedPCA(n_threads=n_threads).fit(heater[0]).impute(heater[2]) for n_threads in (1, 2))
    assert_array_equal(serial, parallel)


def test_out_receives_the_result_even_in_place(model, heater, tmp_path):
    X_missing = heater[2]
    mapped = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", float, X_missing.shape)
    methods = [model.impute]
    if not isinstance(model, ITNetImputer):
        methods += [model.reconstruct, partial(model.impute, method="projection")]
    for method in methods:
        assert method(X_missing, out=mapped) is mapped
        assert_array_equal(mapped, method(X_missing))
        in_place = X_missing.copy()
        assert_array_equal(method(in_place, out=in_place), mapped)
        with pytest.raises(ValueError, match="out must be a writable float64"):
            method(X_missing, out=X_missing.astype(np.float32))


@for_each_estimator
def test_rarely_observed_feature_is_learned(estimator_class, heater):
    X_train, X_true = heater[0].copy(), heater[1]
    X_train[np.arange(len(X_train)) % 50 > 0, 30] = np.nan
    X_missing = np.where(np.arange(44) == 30, np.nan, X_true)
    fitted = estimator_class(3).fit(X_train)
    assert compute_rmse(fitted.impute(X_missing), X_true, X_missing) < 0.05  # the noise is 0.025
    assert compute_coverage(fitted, X_true, X_missing) > 0.85


def test_run_of_sentinel_values_in_training_data_is_ignored(heater):
    X_train, X_true, X_missing = heater[0].copy(), *heater[1:]
    X_train[300:420, 5] = -999
    assert compute_rmse(MaskedPCA().fit(X_train).impute(X_missing), X_true, X_missing) < 0.04


@pytest.mark.parametrize("size", [1e9, 1e91])
def test_outlier_that_the_network_kept_does_not_reach_estimates(size):
    rows = make_linear_data(400, 6, 2)[0]
    X_train, X_missing = rows[:300].copy(), mask_cells(rows[300:])
    X_train[7, 2] = size
    imputed = ITNet(2, 4, robust=False).fit(X_train).impute(X_missing)
    assert compute_rmse(imputed, rows[300:], X_missing) < 0.6


def test_duplicate_rows_do_not_shrink_std():
    rows = air_heater(500)[:, ::4]
    X_missing = add_missing_values(rows[100:], 0.1)
    imputed, std = ITNet(3, 8).fit(np.tile(rows[:100], (10, 1))).impute(X_missing, return_std=True)
    assert np.mean((np.abs(imputed - rows[100:]) < 1.96 * std)[np.isnan(X_missing)]) > 0.85


@for_each_estimator
def test_intermittent_feature_is_not_masked_as_outliers(estimator_class):
    rng = np.random.default_rng(0)
    rows = make_linear_data(3000)[0]
    rows[:, 0] = (rng.random(3000) < 0.03) * rng.exponential(size=3000)
    fits = [estimator_class(3, random_state=seed).fit(rows) for seed in range(3)]  # each masks few non-zero values
    assert_array_equal(fits[0].bounds_[:, 0], [0, np.inf])
    assert np.mean([fitted.replacement_rmse_[0] for fitted in fits]) > 0.5 * rows[:, 0].std()


def test_rare_minimum_is_not_a_bound_if_an_outlier_lies_below_it():
    rows = make_linear_data(2000)[0]
    rows[:, 0], rows[:, 1] = rows[:, 0].clip(np.quantile(rows[:, 0], 0.005), None), rows[:, 1].clip(0.1, None)
    assert np.isfinite(MaskedPCA().fit(rows).bounds_[0, :2]).all()
    rows[10, 0] = rows[20, 1] = -500
    assert_array_equal(MaskedPCA().fit(rows).bounds_[0, :2], [-np.inf, 0.1])
