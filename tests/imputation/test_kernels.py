"""The imputation kernels against dense formulas in covariance form, and SciPy's densities."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.cluster.vq import vq
from scipy.special import softmax
from scipy.stats import multivariate_t

from itcore.imputation import columns
from itcore.imputation.asinh import AsinhTransform, compute_asinh_candidates
from itcore.imputation.ensemble import GroupEnsemble
from itcore.imputation.impute import ImputationKernel
from itcore.imputation.mixture import DEGREES_OF_FREEDOM, StudentMixtures
from itcore.imputation.mixture_em import assign_components, cluster_rows, compute_component_moments
from itcore.imputation.stacking import stack_predictions
from itcore.linalg.missing_cells import MissingCells
from itcore.linalg.symmetric import JITTER, compute_scatter, invert_covariances
from itcore.preprocessing.outliers import OutlierDetector
from itnet.runtime.network.net import Net


def make_covariance(rng, n):
    factor = rng.normal(size=(n, n + 2))
    return factor @ factor.T / n + 0.01 * np.eye(n)


def make_incomplete_rows(rng, count, n):
    rows = rng.normal(size=(count, n))
    rows[rng.random((count, n)) < rng.random((count, 1))] = np.nan
    rows[0], rows[1] = np.nan, 0.5
    return rows


def compute_dense_conditional(row, mean, covariance):
    observed = ~np.isnan(row)
    inverse = np.linalg.inv(covariance[np.ix_(observed, observed)])
    gain, residual = covariance[:, observed] @ inverse, (row - mean)[observed]
    return mean + gain @ residual, covariance - gain @ covariance[observed], residual @ inverse @ residual, inverse


def compute_variance_factor(distance, row):
    return (DEGREES_OF_FREEDOM + distance) / (DEGREES_OF_FREEDOM + np.isfinite(row).sum())


@pytest.mark.parametrize("n", [1, 3, 6, 11, 13, 32])
def test_conditioning_matches_dense_formulas(n):
    rng = np.random.default_rng(n)
    rows, mean, covariance = make_incomplete_rows(rng, 61, n), rng.normal(size=n), make_covariance(rng, n)
    estimates = np.nan_to_num(rows, nan=3.0)
    scatter = compute_scatter(estimates)
    change, covariance_sum = MissingCells(np.isnan(rows)).update_estimates(estimates, mean, np.linalg.inv(covariance))
    imputed, conditional_covariances, *_ = zip(*(compute_dense_conditional(row, mean, covariance) for row in rows))
    assert_allclose(estimates, imputed, atol=1e-8)
    assert_allclose(covariance_sum, sum(conditional_covariances), atol=1e-7)
    augmented = np.column_stack([imputed, np.ones(61)])
    assert_allclose(scatter + change, augmented.T @ augmented, atol=1e-6)
    assert_allclose(compute_scatter(estimates, np.arange(5, 60)), augmented[5:60].T @ augmented[5:60], atol=1e-6)


def test_column_passes_match_numpy():
    rng = np.random.default_rng(0)
    rows, low = make_incomplete_rows(rng, 90, 7).round(1), rng.normal(-1, 0.2, 7)
    rows[:, 6], rows[80] = np.nan, rows[3]
    assert_array_equal(columns.find_cells_outside(rows, low, low + 2), np.flatnonzero((rows < low) | (rows > low + 2)))
    standardized = np.empty_like(rows)
    columns.standardize_rows(rows, low, -low, standardized)
    assert_allclose(standardized, (rows - low) / -low)
    assert_array_equal(columns.sample_columns(rows, 45), np.where(np.isnan(rows[::2]), rows[1::2], rows[::2]))
    hashes = columns.hash_rows(rows)
    assert_array_equal(hashes == 0, np.isnan(rows).all(axis=1))
    assert_array_equal(
        hashes[:, None] == hashes, (np.nan_to_num(rows, nan=9)[:, None] == np.nan_to_num(rows, nan=9)).all(2)
    )
    levels = np.array(columns.count_extreme_levels(rows))
    for column, values in enumerate(rows.T[:6]):
        unique, counts = np.unique(values[~np.isnan(values)], return_counts=True)
        assert_array_equal(levels[:, :, column], [unique[[0, -1]], counts[[0, -1]], counts[[1, -2]]])
    assert_array_equal(levels[:, 0, 6], [np.nan, 0, 0])


def filter_outliers_densely(row, covariance, threshold):
    candidate, clean = row.copy(), row.copy()
    for _ in range(min(8, (len(row) + 2) // 3)):
        observed = np.flatnonzero(np.isfinite(candidate))
        if not len(observed):
            break
        *_, distance, inverse = compute_dense_conditional(candidate, np.zeros(len(row)), covariance)
        errors = inverse @ candidate[observed] / np.diag(inverse)
        reductions = errors**2 * np.diag(inverse)
        worst, reduction = observed[reductions.argmax()], reductions.max()
        row_threshold = threshold * max(1, np.sign(row[worst]) * (row[worst] - errors[reductions.argmax()]) / 1.5)
        if reduction <= row_threshold**2:
            break
        candidate[worst] = np.nan
        if reduction > row_threshold**2 * compute_variance_factor(distance - reduction, candidate):
            clean = candidate.copy()
    return clean


@pytest.mark.parametrize("n", [1, 5, 17, 40])
def test_outlier_filter_matches_dense_refits(n):
    rng = np.random.default_rng(n)
    covariance = make_covariance(rng, n)
    rows = rng.multivariate_normal(np.zeros(n), covariance, 100) + 15 * (rng.random((100, n)) < 0.08)
    rows[rng.random(rows.shape) < 0.2] = np.nan
    detector = OutlierDetector(np.zeros(n), np.linalg.inv(covariance), 6, np.zeros((2, n)))
    cells = detector.find_outliers(2 * rows + 1, np.ones(n), np.full(n, 2.0))
    clean = [filter_outliers_densely(row, covariance, 6) for row in rows]
    assert len(cells)
    assert_array_equal(cells, np.flatnonzero(np.isnan(clean) & ~np.isnan(rows)))


def make_components(rng, n, count):
    covariances = np.array([make_covariance(rng, n) + np.eye(n) for _ in range(count)])
    weights = rng.uniform(0.1, 1, count)
    log_scales = np.log(weights) - np.linalg.slogdet(covariances)[1] / 2
    return 0.3 * rng.normal(size=(count, n)), covariances, weights, log_scales


def build_kernel(mixtures, weights, residuals=None, net=(), asinh=None):
    n = weights.shape[1]
    outlier_filter = OutlierDetector(np.zeros(n), np.eye(n), 6, np.zeros((2, n)))
    group = GroupEnsemble(outlier_filter, mixtures, weights, np.ones(n), asinh, residuals)
    return ImputationKernel(
        [group], np.arange(n), np.zeros(n), np.ones(n), np.full((2, n), [[-9], [9]]), np.ones(n), *net
    )


def predict_cells(kernel, rows, network_offsets=None):
    """Return the base estimates and variances, each (n_rows, n_features, n_estimators)."""
    predictions = np.zeros((*rows.shape, 2, 4))
    predictions[np.isnan(rows)] = kernel.compute_base_predictions(rows, network_offsets)
    return predictions[:, :, 0], predictions[:, :, 1]


@pytest.mark.parametrize(("n", "temperature"), [(2, 1), (9, 2), (40, 1)])
def test_mixtures_weight_components_by_student_density(n, temperature):
    rng = np.random.default_rng(n)
    rows = make_incomplete_rows(rng, 13, n)[1:]
    rows[:, 0] = 0.1
    means, covariances, weights, log_scales = make_components(rng, n, 25)
    mixtures = StudentMixtures(means, np.linalg.inv(covariances), log_scales, [2, 3, 6, 25], 2, temperature)
    estimates, variances = predict_cells(build_kernel(mixtures, np.ones((2, n))), rows)

    for i, row in enumerate(rows):
        observed = ~np.isnan(row)
        densities = np.log(weights) + [
            multivariate_t.logpdf(
                row[observed], mean[observed], covariance[np.ix_(observed, observed)], DEGREES_OF_FREEDOM
            )
            for mean, covariance in zip(means, covariances)
        ]
        for members in (densities[3:6], densities[6:]):
            members[:] = members.max() + (members - members.max()) / temperature
        parts = [compute_dense_conditional(row, mean, covariance) for mean, covariance in zip(means, covariances)]
        moments = np.array([[m, m**2 + np.diag(c) * compute_variance_factor(d, row)] for m, c, d, _ in parts])
        mixture_moments = [
            np.tensordot(softmax(densities[members]), moments[members], 1)
            for members in ([0, 1, 2], [0, 1, 3, 4, 5], [0, 1, *range(6, 25)])
        ]
        for estimator, (first, second) in enumerate([mixture_moments[0], np.mean(mixture_moments[1:], axis=0)]):
            assert_allclose(estimates[i, ~observed, estimator], first[~observed], atol=1e-10)
            assert_allclose(variances[i, ~observed, estimator], (second - first**2)[~observed], rtol=1e-9)


@pytest.mark.parametrize("n", [3, 13])
def test_linear_network_with_residuals_equals_one_gaussian(n):
    rng = np.random.default_rng(n)
    layer, centre, scale = rng.normal(size=(n, 3)).astype(np.float32), rng.normal(size=n), rng.uniform(0.5, 2, n)
    projector = Net(2, 0, n, layer.ravel(), np.zeros((1, 2), np.float32)).create_projector(centre, scale)
    prior = np.array([[0.3, -0.2], [0.5, 2], [-1e9, -1e9], [1e9, 1e9]])
    rows, mean, covariance = make_incomplete_rows(rng, 21, n), rng.normal(size=n), make_covariance(rng, n)
    mixtures, residuals = (
        StudentMixtures(np.zeros((1, n)), np.eye(n)[None], np.zeros(1), [0, 1]),
        (mean, np.linalg.inv(covariance)),
    )
    kernel, offsets = build_kernel(mixtures, np.ones((2, n)), residuals, (projector, prior)), rng.normal(size=(21, n))
    estimates, variances = predict_cells(kernel, rows, offsets)

    jacobian = scale[:, None] * layer[:, :2]
    mean = mean + centre + scale * layer[:, 2] + jacobian @ prior[0]
    for i, (row, missing) in enumerate(zip(rows, np.isnan(rows))):
        imputed, conditional_covariance, distance, _ = compute_dense_conditional(
            row, mean + offsets[i], covariance + jacobian / prior[1] @ jacobian.T
        )
        assert_allclose(estimates[i, missing, 1], imputed[missing], atol=1e-4)
        assert_allclose(
            variances[i, missing, 1],
            np.diag(conditional_covariance)[missing] * compute_variance_factor(distance, row),
            rtol=1e-4,
        )


def test_asinh_extrapolates_linearly_and_inverts_for_a_collinear_feature():
    asinh = AsinhTransform(np.array([[-1, 2, -0.5, 3, 1.5, -0.7]] * 2 + [[0, 0, 0, 0, 1, 0]]))
    values = np.linspace(-4, 8.5, 26)
    clipped = np.clip((values + 1) / 2, -0.5, 3)
    expected = -0.7 + 1.5 * (np.arcsinh(clipped) + ((values + 1) / 2 - clipped) / np.hypot(1, clipped))
    rows = np.column_stack([values, np.full(26, np.nan), values / 4])
    transformed, mean, variance = asinh.transform(rows)
    assert_allclose(transformed, np.column_stack([expected, rows[:, 1:]]), atol=1e-13)
    assert_allclose([mean, variance], [transformed.mean(axis=0), transformed.var(axis=0)])

    collinear = np.array([[1, 1, 0], [1, 1, 0], [0, 0, 1]]) + 1e-7 * np.eye(3)
    mixtures = StudentMixtures(np.zeros((1, 3)), np.linalg.inv(collinear)[None], np.zeros(1), [0, 1])
    assert_allclose(
        predict_cells(build_kernel(mixtures, np.ones((1, 3)), asinh=asinh), rows)[0][:, 1, 0],
        values,
        atol=1e-4,
    )


def test_asinh_candidates_are_standardized_and_have_their_log_derivatives():
    rng = np.random.default_rng(0)
    sample, is_observed, centres = rng.exponential(size=(37, 3)), rng.random((37, 3)) < 0.7, rng.normal(size=(2, 3))
    candidates, log_derivatives = compute_asinh_candidates(sample, is_observed, centres, np.array([0.0, 2.0]))
    scaled = (sample - centres[1]) / 2
    for index, (values, derivatives) in enumerate([(sample, 1), (np.arcsinh(scaled), 0.5 / np.hypot(1, scaled))]):
        assert_allclose(candidates[:, index].T, (values - values.mean(axis=0)) / values.std(axis=0), atol=1e-4)
        expected = np.log(np.ones((37, 3)) * derivatives / values.std(axis=0)).mean(axis=0, where=is_observed)
        assert_allclose(log_derivatives[:, index], expected, atol=1e-4)


def test_clustering_runs_one_k_means_step():
    rng = np.random.default_rng(0)
    points, rows, features = rng.normal(size=(150, 5)).astype(np.float32), np.arange(20, 130), np.array([3, 0, 4])
    selected = points[rows][:, features]
    labels = vq(selected, selected[:6])[0]
    centres = [np.vstack([selected[labels == k], selected[k]]).mean(axis=0) for k in range(6)]
    assert_array_equal(cluster_rows(points, rows, features, selected[:6]), vq(selected, np.array(centres))[0])


@pytest.mark.parametrize("n", [1, 11])
def test_rows_are_assigned_to_the_component_of_highest_density(n):
    rng = np.random.default_rng(n)
    X, rows = rng.normal(size=(70, n)), np.arange(10, 70)
    means, covariances, weights, log_scales = make_components(rng, n, 5)
    whitening = np.linalg.inv(np.linalg.cholesky(covariances)).astype(np.float32)
    labels, distances = assign_components(X, rows, means, np.tril(whitening), log_scales)
    densities = [multivariate_t.logpdf(X[rows], *moments, DEGREES_OF_FREEDOM) for moments in zip(means, covariances)]
    assert_array_equal(labels, (np.transpose(densities) + np.log(weights)).argmax(axis=1))
    assert_allclose(distances, (np.matvec(whitening[labels], X[rows] - means[labels]) ** 2).sum(axis=1), atol=1e-4)


@pytest.mark.parametrize("n", [1, 7])
def test_component_moments_match_a_weighted_em_step(n):
    rng = np.random.default_rng(n)
    rows, labels = make_incomplete_rows(rng, 200, n), rng.choice([0, 1, 3], 200)
    means, covariances, *_ = make_components(rng, n, 4)
    X, precisions = np.nan_to_num(rows), np.linalg.inv(covariances)
    arguments = X, MissingCells(np.isnan(rows)), np.arange(200), labels, means
    assert_allclose(compute_component_moments(*arguments)[2][1], np.cov(X[labels == 1].T) * (np.sum(labels == 1) - 1))
    distances = np.vecdot(X - means[labels], np.matvec(precisions[labels], X - means[labels]))
    sizes, new_means, scatters = compute_component_moments(*arguments, precisions, distances)
    assert sizes[2] == 0 and not scatters[2].any()
    for k in (0, 1, 3):
        members = rows[labels == k]
        imputed, conditional_covariances, distances, _ = zip(
            *(compute_dense_conditional(row, means[k], covariances[k]) for row in members)
        )
        weights = np.array(list(map(compute_variance_factor, distances, members))) ** -0.5
        assert_allclose(new_means[k], np.average(imputed, 0, weights))
        assert_allclose(
            scatters[k],
            len(members) * np.cov(np.transpose(imputed), bias=True, aweights=weights) + sum(conditional_covariances),
        )


@pytest.mark.parametrize("n", [1, 12, 29])
def test_batched_inversion_matches_numpy(n):
    rng = np.random.default_rng(n)
    covariances, ridges = make_components(rng, n, 5)[1], rng.random((5, n))
    whitening = np.zeros(covariances.shape, np.float32)
    precisions, log_determinants = invert_covariances(covariances, ridges, whitening)
    assert_allclose(precisions, np.linalg.inv(covariances + (ridges + JITTER)[:, None] * np.eye(n)), atol=1e-9)
    assert_allclose(log_determinants, np.linalg.slogdet(precisions)[1])
    assert_allclose(whitening.mT @ whitening, precisions, atol=1e-6)
    covariances[-1, 0, 0] = -2
    with pytest.raises(FloatingPointError, match="not positive definite"):
        invert_covariances(covariances, ridges)


def test_stacking_downweights_high_variance_estimators():
    predictions = np.array([[[1.0, 9, 3, 9], [1, 9, 2, 9]], [[1, 9, 3, 9], [1, 9, 12, 9]]])
    stacked = stack_predictions(predictions, np.array([0, 0]), np.array([0, 2]), np.ones((2, 1)))
    assert_allclose(stacked, [[2, 1.5], [2.5, 4.5]])


def test_result_is_independent_of_batch_and_thread_count():
    rng = np.random.default_rng(0)
    rows = make_incomplete_rows(rng, 600, 30)
    means, covariances, _, log_scales = make_components(rng, 30, 3)
    kernel = build_kernel(StudentMixtures(means, np.linalg.inv(covariances), log_scales, [0, 3]), np.ones((1, 30)))
    batched, row_by_row = np.zeros((2, 2, *rows.shape))
    assert_array_equal(
        kernel.impute_rows(rows, *batched, True, n_threads=2), np.flatnonzero(np.isnan(rows).all(axis=1))
    )
    for i in range(len(rows)):
        kernel.impute_rows(rows[i : i + 1], *row_by_row[:, i : i + 1], True)
    assert_array_equal(row_by_row, batched)


def test_invalid_shapes_are_rejected():
    rows, eye = np.zeros((3, 2)), np.eye(2)
    mixtures = StudentMixtures(rows[:1], eye[None], np.zeros(1), [0, 1])
    with pytest.raises(ValueError, match="mean"):
        MissingCells(rows > 0).update_estimates(rows, np.zeros(3), eye)
    with pytest.raises(ValueError, match="offsets"):
        StudentMixtures(rows[:1], eye[None], np.zeros(1), [0, 2])
    with pytest.raises(ValueError, match="weights"):
        build_kernel(mixtures, np.ones((2, 2)))
    with pytest.raises(ValueError, match="require a projector"):
        build_kernel(mixtures, np.ones((2, 2)), (np.zeros(2), eye))
    with pytest.raises(ValueError, match="shape"):
        build_kernel(mixtures, np.ones((1, 2))).impute_rows(rows, rows[:2], None, True)
