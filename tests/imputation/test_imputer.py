"""ITNetImputer as a member of a scikit-learn pipeline."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.impute import KNNImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from itnet import ITNetImputer
from itnet.datasets import air_heater


@parametrize_with_checks([ITNetImputer()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.fixture(scope="module")
def frame():
    return air_heater(400, as_frame=True).iloc[:, ::4].set_axis(pd.date_range("2020", periods=400, freq="h"))


def mask_cells(frame):
    return frame.mask(np.random.default_rng(0).random(frame.shape) < 0.2)


def test_pipeline_score_beats_knn_imputer(frame):
    inputs, target = mask_cells(frame), frame.sum(axis=1)
    score, knn_score = (
        make_pipeline(imputer, Ridge()).fit(inputs[:300], target[:300]).score(inputs[300:], target[300:])
        for imputer in (ITNetImputer(), KNNImputer())
    )
    assert 1 - score < 0.5 * (1 - knn_score)


def test_transform_follows_scikit_learn_and_impute_matches_column_names(frame):
    X_missing = mask_cells(frame)
    imputer = ITNetImputer().fit(X_missing)
    assert type(imputer.transform(X_missing)) is np.ndarray
    imputed = imputer.set_output(transform="pandas").transform(X_missing)
    assert (
        imputed.index.equals(frame.index) and imputed.columns.equals(frame.columns) and imputed.notna().all(axis=None)
    )
    pd.testing.assert_frame_equal(imputer.impute(X_missing.iloc[:, ::-1].astype("Float64")), imputed.iloc[:, ::-1])
    assert_array_equal(imputer.impute(np.ma.array(frame, mask=X_missing.isna())), imputed)
    with pytest.raises(ValueError, match="same order"):
        imputer.transform(X_missing.iloc[:, ::-1])


def test_empty_rows_get_typical_values_and_empty_columns_stay_nan(frame):
    X_train = frame.assign(unobserved=np.nan)
    with pytest.warns(UserWarning, match="'unobserved'"):
        imputer = ITNetImputer().fit(X_train)
    X_missing = X_train[:3].copy()
    X_missing.iloc[1], X_missing.iloc[2, -1] = np.nan, 5.0
    with (
        pytest.warns(UserWarning, match="no values in column 'unobserved'"),
        pytest.warns(match="row 2020-01-01 01:00"),
    ):
        imputed, std = imputer.impute(X_missing, return_std=True)
    assert_array_equal(imputed.unobserved, [np.nan, np.nan, 5])
    assert_array_equal(std.unobserved, [np.nan, np.nan, 0])
    assert_allclose((imputed.iloc[1, :-1] - frame.mean()) / frame.std(), 0, atol=0.2)
    assert_allclose(std.iloc[1, :-1], frame.std(), rtol=0.4)
    with pytest.warns(UserWarning, match="'unobserved'.* stay NaN"):
        assert np.isnan(imputer.transform(X_train[:2])[:, -1]).all()
    assert imputer.transform(X_missing[2:])[0, -1] == 5  # an observed value raises no warning


@pytest.mark.filterwarnings("ignore:.*have no usable values")
@pytest.mark.parametrize("seed", range(25))
def test_small_incomplete_tables_get_bounded_estimates(seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(rng.choice([3, 6, 13, 40, 130]), rng.integers(1, 7))).cumsum(axis=1)
    rows = rows.round(rng.choice([0, 8]))
    rows[2:][rng.random(rows[2:].shape) < rng.uniform(0.1, 0.9)] = np.nan
    rows[:2, 0] = -1, 1
    imputed, std = ITNetImputer().fit(rows).impute(rows, return_std=True)
    assert np.isfinite(std).all() and np.abs(imputed).max() < 4 * np.nanmax(np.abs(rows))
