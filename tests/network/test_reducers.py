"""The contract that ITNet and MaskedPCA share: scikit-learn's rules, invalid input, and the model file."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import add_missing_values, rms
from sklearn.base import clone
from sklearn.utils.estimator_checks import parametrize_with_checks

import itnet
from itnet import ITNet, MaskedPCA
from itnet.datasets import air_heater

FRAME = air_heater(400, as_frame=True).iloc[:, ::3]
X = FRAME.to_numpy()


@pytest.fixture(params=[ITNet(3, 8), MaskedPCA(3)], ids=["ITNet", "MaskedPCA"])
def model(request):
    return clone(request.param)


@parametrize_with_checks([ITNet(), MaskedPCA()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def replace_cell(row, column, value, table=FRAME):
    table = table.astype(object) if isinstance(value, str) else table.copy()
    table.iloc[row, column] = value
    return table


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (replace_cell(7, 2, np.inf), "'A_air_in_1' holds infinity in row 7"),
        (replace_cell(7, 2, "Bad"), "'A_air_in_1' holds text.*Bad"),
        (FRAME.assign(start=pd.Timestamp("2020"), when=pd.Timestamp("2020")), "'when' holds times"),
        (FRAME[:0], "no rows"),
        (FRAME[:1], "one row"),
        (FRAME[:3], "n_components=3 is more than the data allows"),
        (FRAME.iloc[:, :2], "n_components=3 is more than the data allows"),
        (FRAME.iloc[:, [0, 1, 2, 3, 1]], "duplicate column names.*B_gas_in_1"),
        (FRAME * 0, "no column of X varies"),
        (X[0], "2D array"),
    ],
)
def test_bad_training_data_is_named(model, table, message):
    with pytest.raises(ValueError, match=message):
        model.fit(table)


@pytest.mark.parametrize("method", ["transform", "reconstruct", "impute", "score"])
def test_bad_rows_are_named(model, method):
    use = getattr(model.fit(FRAME), method)
    with pytest.raises(ValueError, match="'A_air_in_1' holds infinity in row 7"):
        use(replace_cell(7, 2, -np.inf))
    with pytest.raises(ValueError, match="A_gas_in_1"):
        use(FRAME.iloc[:, 1:])
    with pytest.raises(ValueError, match=r"X has 14 (features|columns)"):
        getattr(model.fit(X), method)(X[:, 1:])


def test_constant_duplicate_and_empty_columns_keep_their_index(model):
    table = FRAME.assign(shut=7.25, twin=FRAME.iloc[:, 0], dead=np.nan)
    with pytest.warns(UserWarning, match="'dead'"):
        rebuilt = model.fit(table).reconstruct(table)
    assert (rebuilt["shut"] == 7.25).all()
    assert rebuilt["dead"].isna().all()
    assert_allclose(rebuilt["twin"], rebuilt.iloc[:, 0], rtol=1e-3)
    assert_allclose(model.transform(table.assign(shut=1e6, dead=3.0)), model.transform(table), atol=5e-3)


def test_a_row_with_too_few_observed_values_is_nan(model):
    table = X.copy()
    table[0, 2:] = table[1] = np.nan
    model.fit(table)
    for result in (model.embedding_, model.transform(table), model.reconstruct(table)):
        assert np.isnan(result[:2]).all()
        assert np.isfinite(result[2:]).all()
    assert_array_equal(model.impute(table, method="projection")[:2], table[:2])


def test_every_kind_of_array_gives_the_same_answer(model):
    whole = np.round(10 * X)
    frozen = whole.copy()
    frozen.flags.writeable = False
    reference = clone(model).fit(whole)
    strided = np.repeat(whole, 2, axis=1)[:, ::2]
    for table in (
        frozen,
        np.asfortranarray(whole),
        strided,
        whole.astype(int),
        whole.astype(np.float32),
        whole.tolist(),
    ):
        actual = model.fit(table).reconstruct(table)
        assert_allclose(actual, reference.reconstruct(whole.astype(actual.dtype)), rtol=1e-4)
    assert_array_equal(frozen, whole)


def test_every_missing_value_marker_is_recognized(model):
    incomplete = add_missing_values(X, 0.1)
    expected = model.fit(incomplete).transform(incomplete)
    masked = np.ma.array(np.nan_to_num(incomplete, nan=1e9), mask=np.isnan(incomplete))
    nullable = pd.DataFrame(incomplete).astype("Float64")
    for table in (masked, nullable, nullable.astype(object)):
        assert_allclose(model.fit(table).transform(table), expected, atol=1e-3)


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
def test_float64_results_are_smooth_enough_for_finite_differences(model, missing_fraction):
    rows, direction = add_missing_values(X[:40], missing_fraction), np.random.default_rng(0).standard_normal(X.shape[1])
    latent = model.fit(X).transform(rows)
    for function, point, change in [
        (model.transform, rows, direction),
        (model.reconstruct, rows, direction),
        (model.inverse_transform, latent, direction[:3]),
    ]:
        expected = (function(point + 1e-3 * change) - function(point - 1e-3 * change)) / 2e-3
        actual = (function(point + 1.5e-8 * change) - function(point)) / 1.5e-8
        assert_allclose(actual, expected, atol=0.01 * np.abs(expected).max())


def test_units_and_offsets_do_not_change_the_fit(model):
    units, offsets = np.logspace(-9, 9, X.shape[1]), 1e6 * X.std(axis=0)
    expected = model.fit(X).reconstruct(X)
    converted = (X + offsets) * units
    assert rms((model.fit(converted).reconstruct(converted) / units - offsets - expected) / X.std(axis=0)) < 1e-5


def test_own_methods_match_columns_by_name_and_keep_labels(model):
    table = pd.DataFrame(add_missing_values(X, 0.1), pd.date_range("2020", periods=len(X)), FRAME.columns)
    shuffled = table.iloc[:, np.random.default_rng(0).permutation(X.shape[1])]
    model.fit(table)
    pd.testing.assert_frame_equal(model.reconstruct(shuffled), model.reconstruct(table)[shuffled.columns])
    pd.testing.assert_frame_equal(
        model.impute(shuffled, method="projection")[shuffled.notna()], shuffled, check_exact=True
    )
    with pytest.raises(ValueError, match="same order"):
        model.transform(shuffled)
    assert model.set_output(transform="pandas").transform(table).index.equals(table.index)


def test_components_are_centred_uncorrelated_ordered_and_signed(model):
    latent = model.fit_transform(X)
    assert_allclose(latent.mean(axis=0) / latent.std(axis=0), 0, atol=0.01)
    assert_allclose(np.corrcoef(latent.T), np.eye(3), atol=0.01)
    fractions = model.explained_variance_ratio_
    assert (np.diff(fractions) < 0).all()
    assert fractions.sum() == pytest.approx(1 - rms((model.reconstruct(X) - X) / X.std(axis=0)) ** 2, abs=1e-3)
    assert_allclose(model.embedding_, latent, atol=0.1)
    assert np.corrcoef(model.set_params(random_state=5).fit_transform(X)[:, 0], latent[:, 0])[0, 1] > 0.9


def test_weights_bias_the_fit(model):
    model.set_params(n_components=1)
    favoured = X[:, 0] > np.median(X[:, 0])
    plain = (model.fit(FRAME).reconstruct(FRAME) - FRAME).to_numpy() / X.std(axis=0)
    by_row = (model.fit(X, sample_weight=1 + 99 * favoured).reconstruct(X) - X) / X.std(axis=0)
    by_sensor = model.set_params(sensor_weights={"B_gas_in_1": 100}).fit(FRAME).reconstruct(FRAME) - FRAME
    assert rms(by_row[favoured]) / rms(by_row[~favoured]) < 0.8 * rms(plain[favoured]) / rms(plain[~favoured])
    assert rms(by_sensor["B_gas_in_1"] / X[:, 1].std()) < 0.3 * rms(plain[:, 1])


def test_saving_and_pickling_keep_every_answer(model, tmp_path):
    table = pd.DataFrame(add_missing_values(X, 0.1), columns=FRAME.columns)
    model.set_params(sensor_weights={"B_gas_in_1": 2.0}).fit(table).save(tmp_path / "model")
    loaded = itnet.load(tmp_path / "model")
    assert (type(loaded), loaded.get_params(), loaded.report_) == (type(model), model.get_params(), model.report_)
    for restored in (loaded, itnet.runtime.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(restored.transform(table), model.transform(table))
        assert_array_equal(restored.impute(table), model.impute(table))


def test_a_failed_fit_leaves_the_earlier_model_whole(model):
    expected = model.fit(FRAME).transform(FRAME)
    with pytest.raises(ValueError, match="infinity"):
        model.fit(replace_cell(1, 1, np.inf).iloc[:, :9])
    assert_array_equal(model.transform(FRAME), expected)


def test_more_sensors_than_rows(model):
    rng = np.random.default_rng(0)
    wide = np.tanh(rng.standard_normal((90, 3)) @ rng.standard_normal((3, 300)) / 4) + 0.01 * rng.standard_normal(
        (90, 300)
    )
    assert rms(model.fit(wide[:70]).reconstruct(wide[70:]) - wide[70:]) < 0.2 * wide.std()


def test_numeric_labels_are_matched_like_names(model):
    table = pd.DataFrame(X, columns=range(1, X.shape[1] + 1))
    model.set_params(bounds=(table.min()[::-1], table.max()[::-1]), sensor_weights={15: 2.0}).fit(table)
    assert_array_equal(model.bounds_, [X.min(axis=0), X.max(axis=0)])
    pd.testing.assert_frame_equal(model.reconstruct(table.iloc[:, ::-1]).iloc[:, ::-1], model.reconstruct(table))
    with pytest.raises(ValueError, match="same order"):
        model.transform(table.iloc[:, ::-1])


def test_a_column_that_varies_only_by_rounding_is_constant(model):
    expected = model.fit(X).reconstruct(X)
    table = np.c_[X, (X[:, 2] / 50 + 0.3) - X[:, 2] / 50]
    assert rms(model.fit(table).reconstruct(table)[:, :-1] - X) < 1.1 * rms(expected - X)


def test_results_share_no_labels_with_the_model(model):
    latent = pd.DataFrame(model.fit(FRAME).transform(FRAME))
    model.inverse_transform(latent).columns.name = "changed"
    assert model.inverse_transform(latent).columns.identical(pd.Index(list(FRAME.columns)))


@pytest.mark.parametrize("method", ["inverse_transform", "jacobian"])
def test_an_infinite_component_is_named(model, method):
    with pytest.raises(ValueError, match="column 1 holds infinity in row 0"):
        getattr(model.fit(X), method)([[0, np.inf, 0]])


def test_the_model_file_holds_no_init_array(tmp_path):
    ITNet(3, 8, init=X[:, :3]).fit(X).save(tmp_path / "model")
    assert itnet.load(tmp_path / "model").init == "auto"


@pytest.mark.parametrize("angles", [None, [7]])
def test_warm_start_rejects_numeric_labels_in_another_order(angles):
    frame = pd.DataFrame(X)
    model = ITNet(3, 8, warm_start=True, angles=angles).fit(frame)
    with pytest.raises(ValueError, match="same order"):
        model.fit(frame[frame.columns[::-1]])


@pytest.mark.parametrize("seed", range(3))
def test_masked_pca_fits_collinear_columns_with_an_empty_row(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(100, 1)) @ rng.normal(size=(1, 5))
    model = MaskedPCA().fit(np.vstack([X, np.full(5, np.nan)]))
    assert_allclose(model.reconstruct(X), X, atol=1e-2)
