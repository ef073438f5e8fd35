"""`ITNet.partial_fit` against a fit of all rows."""

import copy
import dataclasses

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import add_missing_values, rms

import itnet
from itnet import ITNet
from itnet.datasets import air_heater

FRAME, TEST = air_heater(2000, as_frame=True), air_heater(1000, random_state=1, as_frame=True)
THRESHOLD, STD = FRAME.iloc[:, 0].median(), FRAME.std()
LOW, HIGH = FRAME[FRAME.iloc[:, 0] < THRESHOLD], FRAME[FRAME.iloc[:, 0] >= THRESHOLD]
TEST_LOW, TEST_HIGH = TEST[TEST.iloc[:, 0] < THRESHOLD], TEST[TEST.iloc[:, 0] >= THRESHOLD]


def compute_errors(model, rows):
    incomplete = pd.DataFrame(add_missing_values(rows.to_numpy(), 0.1), rows.index, rows.columns)
    return np.array([rms((result - rows) / STD) for result in (model.reconstruct(rows), model.impute(incomplete))])


@pytest.fixture(scope="module")
def low_model():
    return ITNet(3, 11).fit(LOW)


@pytest.fixture
def model(low_model):
    return copy.deepcopy(low_model)


def test_a_loaded_model_learns_a_new_range_and_keeps_the_old_one(low_model, tmp_path):
    low_model.save(tmp_path / "model")
    updated, refitted = itnet.load(tmp_path / "model").partial_fit(HIGH), ITNet(3, 11).fit(FRAME)
    for rows in (TEST_LOW, TEST_HIGH):
        assert (compute_errors(updated, rows) < 1.15 * compute_errors(refitted, rows)).all()
    assert compute_errors(low_model, TEST_HIGH)[0] > 1.3 * compute_errors(updated, TEST_HIGH)[0]
    before = low_model.transform(TEST_LOW)
    assert rms((updated.transform(TEST_LOW) - before) / before.std(axis=0)) < 0.05
    assert_allclose(updated.embedding_, updated.transform(HIGH), atol=0.1 * before.std())
    assert (updated.n_samples_seen_, list(updated.feature_names_in_)) == (len(FRAME), list(FRAME.columns))


def test_many_small_updates_do_not_forget(model):
    before = compute_errors(model, TEST_LOW)
    for start in range(0, 240, 20):
        model.partial_fit(HIGH[start : start + 20])
    assert (compute_errors(model, TEST_LOW) < 1.1 * before).all()
    assert model.replacement_rmse_.mean() < 1.25 * ITNet(3, 11).fit(LOW).replacement_rmse_.mean()


def test_the_first_call_is_fit(low_model):
    assert_array_equal(ITNet(3, 11).partial_fit(LOW).transform(TEST), low_model.transform(TEST))


def test_a_model_without_a_row_count_is_updated(model):
    model.model_ = dataclasses.replace(model.model_, n_samples_seen=0)
    assert compute_errors(model.partial_fit(HIGH), TEST)[0] < 1.15 * compute_errors(ITNet(3, 11).fit(FRAME), TEST)[0]


def test_outliers_and_zero_weights_refer_to_the_new_rows(model):
    rows, weights = HIGH.copy(), np.ones(len(HIGH))
    rows.iloc[7, 5], rows.iloc[100:200], weights[100:200] = 1e6, 0.0, 0
    assert [7, 5] in model.partial_fit(rows, sample_weight=weights).wild_cells_.tolist()
    assert compute_errors(model, TEST)[0] < 0.035


def test_column_options_and_new_columns_carry_over():
    table = FRAME.iloc[:600, ::4].assign(wind=(FRAME.iloc[:600, 0] * 9) % 360 - 180, valve=0.0)
    model = ITNet(3, 11, angles=["wind"], bounds={"valve": (0, 1)}, sensor_weights={"wind": 2}).fit(table[:300])
    later = table[300:].assign(valve=(table.iloc[300:, 1].rank() / 300))
    reconstructed = model.partial_fit(later).reconstruct(later)
    assert reconstructed["wind"].between(-180, 180).all()
    assert np.corrcoef(reconstructed["valve"], later["valve"])[0, 1] > 0.5
    assert model.bounds_[:, -1].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (HIGH.iloc[:, :9], "feature names should match"),
        (HIGH.assign(A_air_in_1=np.inf), f"'A_air_in_1' holds infinity in row {HIGH.index[0]}"),
    ],
)
def test_bad_rows_are_named_and_leave_the_model_whole(model, low_model, rows, message):
    with pytest.raises(ValueError, match=message):
        model.partial_fit(rows)
    assert_array_equal(model.transform(TEST), low_model.transform(TEST))
