"""Scaling, fold assignment, sentinel values and ridge regression, against NumPy and scikit-learn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge

from itcore.preprocessing.sampling import compute_column_statistics
from itcore.preprocessing.sentinels import classify_sentinels
from itnet.training.linalg.regression import fit_bayesian_ridge, solve_ridge
from itnet.training.preprocessing.scaling import compute_quantiles, fit_standard_scaling, merge_column_statistics
from itnet.training.preprocessing.splits import assign_block_folds, assign_interleaved_folds


@pytest.fixture
def values():
    rng = np.random.default_rng(0)
    return np.where(rng.random((101, 4)) < 0.2, np.nan, 1e6 + rng.standard_normal((101, 4)))


def test_standard_scaling_ignores_missing_values(values):
    scaling = fit_standard_scaling(np.column_stack([values, np.full(101, 7.0), np.full(101, np.nan)]))
    assert_allclose(scaling.centre, [*np.nanmean(values, axis=0), 7, 0], rtol=1e-12)
    assert_allclose(scaling.scale, [*np.nanstd(values, axis=0), 1, 1])


def test_merged_shard_statistics_match_the_whole_matrix(values):
    shift = np.full(4, 1e6)
    summary = merge_column_statistics(
        [compute_column_statistics(shard, shift) for shard in np.array_split(values, 3)], shift
    )
    expected = [function(values, axis=0) for function in (np.nanmean, np.nanstd, np.nanmin, np.nanmax)]
    assert_allclose(summary, [np.isfinite(values).sum(axis=0), *expected], rtol=1e-9)


def test_quantiles_match_numpy(values):
    levels = 0, 0.13, 0.5, 1
    assert_array_equal(compute_quantiles(values, *levels), np.nanquantile(values, levels, axis=0, method="nearest"))


def test_fold_assignment():
    assert assign_block_folds(12, 2).tolist() == [0, 0, 1, 1] * 3
    assert assign_block_folds(3, 3).tolist() == [0, 1, 2]
    assert assign_interleaved_folds(np.arange(6), 3, max_rows=4).tolist() == [0, 1, 2, 0, -1, -1]


def test_sentinels_are_well_known_or_shared_by_three_columns_and_never_zero():
    rows = [[-999.9, 555], [555] * 3, [555] * 2, [0] * 3]
    row_indices = np.repeat(np.arange(4), [len(row) for row in rows])
    is_sentinel = classify_sentinels(row_indices, np.concatenate(rows).astype(np.float32))
    assert np.flatnonzero(is_sentinel).tolist() == [0, 2, 3, 4]
    assert classify_sentinels(row_indices[:0], np.empty(0)).shape == (0,)


def test_ridge_matches_scikit_learn_and_tolerates_missing_targets():
    rng = np.random.default_rng(0)
    features, weights = rng.standard_normal((200, 5)), rng.standard_normal((5, 3))
    targets = features @ weights
    assert_allclose(solve_ridge(features, targets, 3.0), Ridge(3.0, fit_intercept=False).fit(features, targets).coef_.T)
    targets[::10, 0] = np.nan
    assert_allclose(solve_ridge(features, targets, 1e-6), weights, atol=1e-3)


def test_bayesian_ridge_recovers_coefficients_and_noise():
    rng = np.random.default_rng(0)
    features = rng.standard_normal((2000, 3))
    fit = fit_bayesian_ridge(features, 2 + features @ [1, 0, -1] + 0.1 * rng.standard_normal(2000))
    assert_allclose([fit.intercept, *fit.coefficients], [2, 1, 0, -1], atol=0.01)
    assert fit.error_variance == pytest.approx(0.01, rel=0.1)
