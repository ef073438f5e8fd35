"""TimeSeriesImputer, as its users see it."""

import dataclasses
import pickle

import dask.array
import dask.dataframe
import numpy as np
import pandas as pd
import pytest
from series import compute_error, draw_drivers, hide_runs
from sklearn.utils.estimator_checks import parametrize_with_checks

import itnet
from itnet import TimeSeriesImputer
from itnet.runtime import Frozen, ModelFileError
from itnet.runtime.modelfile import write_model
from itnet.runtime.temporal import imputer as runtime_imputer
from itnet.training.temporal import fit as training

N_ROWS, N_TRAINING_ROWS = 5000, 3000


def simulate_rows(n_rows, seed):
    signals = np.tanh(draw_drivers(n_rows, 3, seed) @ np.random.default_rng(1).normal(0, 0.5, (3, 6)))
    return signals + 0.1 * draw_drivers(n_rows, 6, seed + 2, memory=0.8)


TRUTH, MANY_ROWS = simulate_rows(N_ROWS, 0), simulate_rows(20_000, 10)  # the latter for precise errors and coverage
NEW_ROWS = TRUTH[N_TRAINING_ROWS:]
TIMES = pd.date_range("2024-01-01", periods=N_ROWS, freq="10min")
NAMES = list("abcdef")


@pytest.fixture(scope="module")
def imputer():
    return TimeSeriesImputer().fit(hide_runs(TRUTH[:N_TRAINING_ROWS], 3))


@pytest.fixture(scope="module")
def plant():
    """True and masked frames with one column of each special kind, and an imputer that was fitted on earlier rows."""
    drivers, rng = draw_drivers(N_ROWS, 5, seed=3), np.random.default_rng(0)
    columns = {
        "feed": 50 + 5 * drivers[:, 0],
        "steam": drivers[:, 1],
        "lab": np.roll(drivers[:, 0], 30) - 0.6 * np.roll(drivers[:, 1], 55) + rng.normal(0, 0.1, N_ROWS),
        "direction": 30 * drivers[:, 2] % 360,
        "flow": drivers[:, 3].clip(0),
        "pump": 1.0 * (drivers[:, 3] > 0),
        "coarse": (4 * drivers[:, 4]).round() / 10,
        "set point": np.full(N_ROWS, 20.0),
    }
    truth = pd.DataFrame(columns, TIMES)
    frame = truth.assign(lab=truth.lab.where(np.arange(N_ROWS) % 24 == 0))
    imputer = TimeSeriesImputer(angles=["direction"], bounds={"steam": (-2.1, None)}).fit(frame[:N_TRAINING_ROWS])
    masked = frame.mask(np.isnan(hide_runs(truth, 4)))
    return truth[N_TRAINING_ROWS:], masked[N_TRAINING_ROWS:], imputer


@parametrize_with_checks([TimeSeriesImputer()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(("length", "whole_rows", "max_ratio"), [(1, False, 0.8), (25, False, 1.0), (5, True, 1.06)])
def test_beats_interpolation_and_row_model_with_calibrated_intervals(imputer, length, whole_rows, max_ratio):
    """Where whole rows of these first-order processes are missing, interpolation is nearly optimal."""
    masked = hide_runs(MANY_ROWS, length, whole_rows)
    filled, std = imputer.impute(masked, return_std=True)
    rivals = [pd.DataFrame(masked).interpolate(limit_direction="both")]
    rivals += [] if whole_rows else [imputer.model_.base_models.reducer.impute(masked)]
    best_error = min(compute_error(rival, MANY_ROWS, masked) for rival in rivals)
    assert compute_error(filled, MANY_ROWS, masked) < max_ratio * best_error
    assert 0.9 < (np.abs(filled - MANY_ROWS) < 1.96 * std)[np.isnan(masked)].mean() < 0.99


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_readings_and_input_are_unchanged(imputer, dtype):
    masked = np.asfortranarray(hide_runs(NEW_ROWS, 2), dtype)
    masked[100:103, 0], masked[200, 1] = -999, 1e20
    original = masked.copy()
    filled, std = imputer.impute(masked, return_std=True)
    is_missing = np.isnan(original)
    assert filled.dtype == std.dtype == dtype and masked.tobytes() == original.tobytes()
    assert filled[~is_missing].tobytes() == original[~is_missing].tobytes()
    assert np.abs(filled[is_missing]).max() < 2 and np.array_equal(std > 0, is_missing)


def test_spike_next_to_a_gap_is_ignored(imputer):
    masked = NEW_ROWS.copy()
    masked[50::100, 0], masked[51::100, :2] = 40, np.nan
    assert compute_error(imputer.transform(masked), NEW_ROWS, masked) < 0.15


def test_std_widens_inside_a_gap(imputer):
    masked = NEW_ROWS.copy()
    masked[100:131] = np.nan
    std = imputer.impute(masked, return_std=True)[1]
    ratios = std[115] / np.maximum(std[100], std[130])
    assert ratios.min() > 1 and ratios.mean() > 1.4


@pytest.mark.parametrize("causal", [False, True])
def test_long_blackout_stays_in_range(imputer, causal):
    filled, std = imputer.impute(np.vstack([NEW_ROWS[:50], np.full((3000, 6), np.nan)]), True, causal=causal)
    assert np.abs(filled).max() < 1.5 and (std[-1] > 0.5 * TRUTH.std(axis=0)).all()


def test_windows_are_independent(imputer):
    windows = hide_runs(NEW_ROWS[:120], 5).reshape(6, 20, 6)
    filled, std = imputer.impute(windows, return_std=True)
    assert filled.shape == std.shape == windows.shape
    np.testing.assert_allclose(filled, [imputer.impute(window) for window in windows], atol=1e-4)


def test_fits_windows():
    windows, masked = np.random.default_rng(0).permutation(TRUTH[:1200].reshape(-1, 12, 6)), hide_runs(NEW_ROWS, 1)
    interpolated = pd.DataFrame(masked).interpolate(limit_direction="both")
    filled = TimeSeriesImputer().fit(windows).transform(masked)
    assert compute_error(filled, NEW_ROWS, masked) < compute_error(interpolated, NEW_ROWS, masked)


@pytest.mark.parametrize("causal", [False, True])
def test_rows_are_not_linked_across_a_hole(plant, causal):
    _, masked, imputer = plant
    parts = masked[:300], masked[900:1200]
    separate = pd.concat([imputer.impute(part, causal=causal) for part in parts])
    pd.testing.assert_frame_equal(imputer.impute(pd.concat(parts), causal=causal), separate, atol=1e-3)


def test_causal_mode_equals_stream(plant):
    _, masked, imputer = plant
    masked, stream = pd.concat([masked[:150], masked[400:450]]), imputer.stream()
    filled, std = imputer.impute(masked, return_std=True, causal=True)
    pushed = np.array([stream.push(row[::-1].dropna(), return_std=True) for _, row in masked.iterrows()])
    np.testing.assert_array_equal(pushed, np.stack([filled, std], axis=1))


def test_saved_stream_continues_exactly(plant, tmp_path):
    _, masked, imputer = plant
    masked, stream, pushed = pd.concat([masked[:90], masked[400:410]]), imputer.stream(), []
    imputer.save(tmp_path / "model")
    model = itnet.runtime.load(tmp_path / "model")
    for index, (_, row) in enumerate(masked.iterrows()):
        if index % 9 == 0:  # also before the first row, and at the hole
            stream.save(tmp_path / "stream")
            stream = model.stream(resume=tmp_path / "stream")
        pushed.append(stream.push(row, return_std=True))
    np.testing.assert_array_equal(pushed, np.stack(imputer.impute(masked, return_std=True, causal=True), axis=1))


def test_foreign_and_damaged_streams_are_rejected(plant, imputer, tmp_path):
    stream, path = imputer.stream(), tmp_path / "stream"
    for row in hide_runs(NEW_ROWS[:5], 1) * [np.nan, 1, 1, 1, 1, 1]:
        stream.push(row)
    stream.save(path)
    with pytest.raises(ModelFileError, match="different model"):
        plant[2].stream(path)
    saved = itnet.runtime.load(path)
    for index, array in enumerate(saved.arrays):
        is_index = saved.array_names[index].endswith(("cells", "n_rows"))
        for damaged in [array[None], array.astype(bool), *([array + 6, -array] if is_index else [])]:
            arrays = (*saved.arrays[:index], damaged, *saved.arrays[index + 1 :])
            write_model(path, dataclasses.replace(saved, arrays=arrays))
            with pytest.raises(ModelFileError, match="damaged stream"):
                imputer.stream(path)
    imputer.save(path)
    with pytest.raises(ModelFileError, match="not the state"):
        imputer.stream(path)


@pytest.mark.parametrize("causal", [False, True])
def test_small_finite_differences_give_the_derivative(plant, causal):
    _, masked, imputer = plant
    masked = masked[:300].assign(lab=np.nan)

    def differentiate(step):
        shifted = [imputer.impute(masked.assign(steam=masked.steam + shift), causal=causal) for shift in (0, step)]
        return (shifted[1] - shifted[0]).lab[60:] / step

    assert differentiate(1e-8).mean() == pytest.approx(-0.6, abs=0.15)
    assert np.quantile(np.abs(differentiate(1e-8) - differentiate(1e-5)), 0.95) < 1e-3


def test_fit_is_independent_of_thread_count():
    masked = hide_runs(TRUTH[:400], 3)
    serial, parallel = (TimeSeriesImputer(n_threads=count).fit(masked).impute(masked, True) for count in (1, 3))
    np.testing.assert_array_equal(serial, parallel)


def test_causal_mode_beats_last_reading(imputer):
    masked = hide_runs(MANY_ROWS, 5)
    filled, std = imputer.impute(masked, return_std=True, causal=True)
    last_readings = pd.DataFrame(masked).ffill().fillna(0)
    assert compute_error(filled, MANY_ROWS, masked) < 0.7 * compute_error(last_readings, MANY_ROWS, masked)
    assert 0.9 < (np.abs(filled - MANY_ROWS) < 1.96 * std)[np.isnan(masked)].mean() < 0.99


@pytest.mark.parametrize("causal", [False, True])
def test_soft_sensor_with_dead_times(plant, causal):
    truth, masked, imputer = plant
    filled = imputer.impute(masked.assign(lab=np.nan), causal=causal)
    assert np.sqrt(np.mean((filled.lab - truth.lab)[60:] ** 2)) < 0.3 * truth.lab.std()


def test_angles_bounds_and_levels(plant):
    truth, masked, imputer = plant
    filled = imputer.impute(masked).where(masked.isna())
    assert ((filled.direction - truth.direction + 180) % 360 - 180).abs().mean() < 12
    assert filled.direction.dropna().between(0, 360).all() and filled.flow.min() >= 0
    lowered = masked.assign(steam=masked.steam - 2).astype(np.float32)
    assert -2.1 <= float(imputer.impute(lowered).steam[masked.steam.isna()].min()) < -2.099
    assert set(filled.pump.dropna()) == {0, 1} and (filled.pump - truth.pump).abs().mean() < 0.1
    assert filled.coarse.dropna().isin(np.arange(-20, 21) / 10).mean() > 0.95
    assert set(filled["set point"].dropna()) == {20}


def test_follows_readings_to_a_new_set_point(plant):
    _, masked, imputer = plant
    filled = imputer.impute(masked.assign(**{"set point": masked["set point"] + 15}))
    np.testing.assert_allclose(filled["set point"], 35, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:no readings in column 2")
def test_empty_training_column_stays_empty():
    rows = np.column_stack([hide_runs(TRUTH[:100, :2], 1), np.full(100, np.nan)])
    with pytest.warns(UserWarning, match="no values in column 2"):
        filled, std = TimeSeriesImputer().fit(rows).impute(rows, return_std=True)
    assert np.isnan([filled[:, 2], std[:, 2]]).all() and np.isfinite(filled[:, :2]).all()


def test_single_column_with_given_lags():
    truth = np.tile(np.random.default_rng(0).normal(size=9), 60)[:, None] + 0.05 * draw_drivers(540, 1)
    masked, imputer = hide_runs(truth, 2), TimeSeriesImputer(lags=[9, 1])
    assert compute_error(imputer.fit_transform(masked), truth, masked) < 0.2 and imputer.lags_.tolist() == [1, 9]


def test_wide_tables_are_split_into_groups(monkeypatch):
    monkeypatch.setattr(training, "MAX_SINGLE_GROUP_SIZE", 4)
    monkeypatch.setattr(training, "MAX_GROUP_SIZE", 4)
    truth = np.tile(draw_drivers(500, 2, memory=0.5), 3) + 0.05 * draw_drivers(500, 6, seed=1)
    masked, imputer = hide_runs(truth, 1), TimeSeriesImputer()
    assert compute_error(imputer.fit_transform(masked), truth, masked) < 0.05
    assert sorted(group.columns.tolist() for group in imputer.model_.base_models.groups) == [[0, 2, 4], [1, 3, 5]]


@pytest.mark.parametrize("causal", [False, True])
def test_blocks_of_a_memory_map_are_filled_in_place(imputer, causal, tmp_path, monkeypatch):
    masked = hide_runs(TRUTH, 30)
    expected = imputer.impute(masked, causal=causal)
    monkeypatch.setattr(runtime_imputer, "BLOCK_CELLS", 1)
    monkeypatch.setattr(runtime_imputer, "MIN_BLOCK_ROWS", 1111)
    np.save(tmp_path / "rows.npy", masked)
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r+")
    imputer.impute(mapped, causal=causal, out=mapped)
    np.testing.assert_allclose(mapped, expected, atol=0.01)


def test_dask_array_equals_array(imputer):
    masked = hide_runs(NEW_ROWS, 30)
    results = imputer.impute(dask.array.from_array(masked, ((700, 650, 650), 2)), return_std=True)
    np.testing.assert_allclose(dask.compute(*results), imputer.impute(masked, return_std=True), atol=0.01)


@pytest.mark.parametrize("has_time_column", [False, True])
def test_dask_frame_fits_and_fills(has_time_column):
    frame = pd.DataFrame(hide_runs(TRUTH[:600], 8), TIMES[np.r_[:300, 500:800]], NAMES)
    frame = frame.reset_index() if has_time_column else frame
    lazy_frame = dask.dataframe.from_pandas(frame, npartitions=3)
    imputer = TimeSeriesImputer().fit(lazy_frame)
    assert imputer.model_.longest_step == 7.5 * 600
    pd.testing.assert_frame_equal(imputer.impute(lazy_frame).compute(), imputer.impute(frame), atol=0.01)


def test_saved_and_pickled_models_give_equal_results(plant, tmp_path):
    _, masked, imputer = plant
    expected = imputer.impute(masked)
    imputer.save(path := tmp_path / "plant.itnet")
    for model in (itnet.load(path), itnet.runtime.load(path), pickle.loads(pickle.dumps(imputer))):
        pd.testing.assert_frame_equal(model.impute(masked), expected, check_exact=True)


def iter_temporal_objects(value):
    if isinstance(value, tuple) and value:
        yield from iter_temporal_objects(value[-1])
    elif isinstance(value, Frozen) and ".temporal." in type(value).__module__:
        yield value
        for field in value.get_fields().values():
            yield from iter_temporal_objects(field)


def test_damaged_fields_are_rejected(plant):
    objects = list(iter_temporal_objects(plant[2].model_))
    assert len({type(item) for item in objects}) == 7
    for item in objects:
        for name, array in item.get_fields().items():
            if isinstance(array, np.ndarray):
                for damaged in (array[None], np.full(array.shape, np.nan)):
                    with pytest.raises(ValueError, match=name):
                        dataclasses.replace(item, **{name: damaged})


def test_inconsistent_parts_are_rejected(plant):
    model, replace = plant[2].model_, dataclasses.replace
    base, group = model.base_models, model.base_models.groups[0]
    soft_sensor = base.soft_sensors[0]
    cases = [
        (group.models[1], {"precision": -group.models[1].precision}, "positive definite"),
        (group.models[1], {"lags": np.array([0])}, "ascend"),
        (group, {"models": group.models[1:]}, "first 0 lags"),
        (base, {"groups": (replace(group, columns=group.columns + 50),)}, "distinct indices"),
        (base, {"soft_sensors": (replace(soft_sensor, sources=soft_sensor.sources + 50),)}, "sources"),
        (model, {"causal_gate": replace(model.causal_gate, biases=model.causal_gate.biases[1:])}, "biases"),
        (model, {"levels": (replace(model.levels[0], column=50),)}, "levels"),
    ]
    for item, changes, message in cases:
        with pytest.raises(ValueError, match=message):
            replace(item, **changes)


@pytest.mark.parametrize(
    ("X", "times", "lags", "message"),
    [
        (TRUTH[:5], None, "auto", "5 sample.*at least 10 rows"),
        (np.broadcast_to(0.0, (10**5, 5001)), None, "auto", "5,000 columns"),
        (np.broadcast_to(0.0, (10**10, 2)), None, "auto", "2,000,000,000 rows"),
        (TRUTH[:50], np.zeros(50), "auto", "all 50 times are equal"),
        (TRUTH[:50], TIMES[:50][::-1], "auto", "oldest first"),
        (TRUTH[:50], TIMES[:49], "auto", "50 rows"),
        (TRUTH[:50, 0], None, "auto", "2D array"),
        (TRUTH[:48].reshape(4, 12, 6), TIMES[:48], "auto", "times does not apply"),
        (TRUTH[:50], None, [0, 1], "lags must be"),
        (TRUTH[:50], None, [1, 60], "lag of 60"),
    ],
)
def test_fit_names_the_cause_of_an_error(X, times, lags, message):
    with pytest.raises(ValueError, match=message):
        TimeSeriesImputer(lags).fit(X, times=times)


def test_impute_names_the_cause_of_an_error(imputer):
    with pytest.raises(ValueError, match="5 columns"):
        imputer.impute(np.zeros((2, 4, 5)))
    with pytest.raises(ValueError, match=r"column 1 .*infinity.* row 2"):
        imputer.impute(np.where(np.arange(24).reshape(4, 6) == 13, np.inf, 0))
    with pytest.raises(ValueError, match=r"shape \(2, 6\)"):
        imputer.stream().push(TRUTH[:2])
