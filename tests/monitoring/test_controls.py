"""The user's controls over a monitor, and its use over months."""

import numpy as np
import pandas as pd
import pytest
from plants import simulate_process, simulate_sensors

import itnet
from itnet import SensorMonitor

FRAME = simulate_sensors(3000)
TRAINING, LATER = FRAME[:2000], FRAME[2000:]


@pytest.fixture(scope="module")
def monitor():
    return SensorMonitor(model="pca").fit(TRAINING)


def add_errors(frame):
    frame = frame.copy()
    frame.iloc[100:160, 1] += 5
    frame.iloc[300:310, 1:3] = np.nan
    frame.iloc[500, 1] = -9999
    return frame


@pytest.mark.parametrize("hindsight", [False, True])
@pytest.mark.parametrize(
    "options, expected",
    [
        ({}, (61, 20)),
        ({"repair": "gaps"}, (0, 20)),
        ({"repair": "none"}, (0, 0)),
        ({"protected_columns": ["S[01]"]}, (0, 10)),
        ({"protected_columns": 1}, (0, 10)),
    ],
)
def test_repair_mode_and_protection_limit_the_changes_but_not_the_flags(options, expected, hindsight):
    dirty = add_errors(LATER)
    result = SensorMonitor(model="pca", **options).fit(TRAINING).check(dirty, hindsight=hindsight)
    is_changed = ~((result.rectified == dirty) | (result.rectified.isna() & dirty.isna()))
    assert ((is_changed & dirty.notna()).sum(axis=None), (is_changed & dirty.isna()).sum(axis=None)) == expected
    assert is_changed.equals(result.changed) and result.faulty["s1"][100:160].all() and result.faulty["s1"].iloc[500]


def test_reading_outside_its_valid_range_is_replaced_within_it():
    limit = LATER["s0"].quantile(0.98)
    result = SensorMonitor(model="pca", valid_ranges={"s0": (None, limit)}).fit(TRAINING).check(LATER)
    assert result.changed["s0"].equals(LATER["s0"] > limit) and result.rectified["s0"].max() <= limit


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"protected_columns": ["*_SP"]}, r"protected_columns.*\*_SP"),
        ({"valid_ranges": {"s9": (0, 1)}}, "valid_ranges.*s9"),
        ({"valid_ranges": {"s0": (1, 0)}}, r"valid_ranges\['s0'\]"),
        ({"repair": "all"}, "repair"),
    ],
)
def test_bad_controls_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        SensorMonitor(**options).fit(TRAINING)


def test_controls_survive_saving(tmp_path):
    monitor = SensorMonitor(model="pca", protected_columns=["s1"], valid_ranges={"s0": (0, None)}).fit(TRAINING)
    monitor.save(tmp_path / "model")
    assert itnet.load(tmp_path / "model").get_params() == monitor.get_params()
    assert not itnet.runtime.load(tmp_path / "model").check(add_errors(LATER)).changed["s1"].any()


@pytest.mark.parametrize("sensor", [0, 3])
def test_detection_limit_separates_found_from_missed_biases(monitor, sensor):
    fractions = []
    for multiple in (0.25, 1.1):
        rows = LATER.copy()
        rows.iloc[200:400, sensor] += multiple * monitor.detection_limits_[sensor]
        fractions.append(monitor.check(rows).faulty.iloc[200:400, sensor].mean())
    assert fractions[0] < 0.2 and fractions[1] > 0.6


def test_wandering_sensor_adapts_and_a_stable_one_does_not():
    rng, frame = np.random.default_rng(0), simulate_sensors(12_000)
    frame["s5"] += 0.3 * simulate_process(rng, 12_000, 0.99)
    monitor, later = SensorMonitor(model="pca").fit(frame[:4000]), frame[4000:]
    for sensor, is_absorbed in (("s5", True), ("s2", False)):
        rows = later.assign(**{sensor: later[sensor] + np.linspace(0, 3, 8000)})
        assert (monitor.check(rows).faulty[sensor][-2000:].mean() < 0.05) == is_absorbed


@pytest.mark.parametrize("kind", ["bias", "frozen", "spike", "process"])
def test_acknowledged_event_stops_alarming(monitor, kind):
    rows = LATER.copy()
    if kind == "frozen":
        rows["s1"] = rows["s1"].mask(np.arange(1000) > 100).ffill()
    else:
        noise = np.random.default_rng(0).normal(0, 3, 900)
        rows.iloc[100:, slice(None) if kind == "process" else 1] += {"bias": 5, "spike": noise}.get(kind, [5, -5] * 3)
    stream = monitor.stream()
    stream.check(rows[:300])
    [event] = stream.open_events
    stream.acknowledge_event(event)
    result = stream.check(rows[300:])
    assert event.kind == kind and not result.changed.any(axis=None) and result.alarm[50:].mean() < 0.2
    with pytest.raises(ValueError, match="not an open"):
        stream.acknowledge_event(event)


def test_partial_fit_accepts_a_new_state_and_keeps_the_old_one_and_saved_streams(tmp_path):
    new = simulate_sensors(2000, seed=1) + np.array([4, -4, 0, 0, 4, 0])
    monitor = SensorMonitor(model="pca").partial_fit(TRAINING)
    assert monitor.check(new[:1000]).alarm.mean() > 0.9
    stream, dirty = monitor.stream(), add_errors(LATER)
    stream.check(dirty[:130])
    stream.save(tmp_path / "state")
    monitor.partial_fit(new[:1000][new.columns[::-1]])
    assert monitor.check(new[1000:]).alarm.mean() < 0.05 and monitor.check(LATER).alarm.mean() < 0.05
    result = monitor.stream(resume=tmp_path / "state").check(dirty[130:])
    assert (result.events[0].sensor, result.events[0].start_row, result.events[0].end_row) == ("s1", 100, 159)
    with pytest.raises(ValueError, match="partial_fit"):
        monitor.partial_fit(new.add_prefix("other_"))


def test_block_reports_the_rows_on_which_push_would_report_events(monitor):
    dirty, stream = add_errors(LATER).to_numpy(), monitor.stream()
    expected = [index for index, row in enumerate(dirty) for _ in stream.push(row).events]
    assert expected and monitor.stream().check(dirty).event_rows == expected


def test_memory_maps_and_dask_frames_give_the_results_of_arrays(monitor, tmp_path):
    dask_dataframe = pytest.importorskip("dask.dataframe")
    dirty = add_errors(LATER)
    expected = monitor.check(dirty).rectified
    training, later = (dask_dataframe.from_pandas(frame, npartitions=3) for frame in (TRAINING, dirty))
    pd.testing.assert_frame_equal(
        SensorMonitor(model="pca").fit(training).check(later).rectified, expected, check_freq=False
    )
    np.save(tmp_path / "rows.npy", np.vstack([TRAINING, dirty]))
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    np.testing.assert_allclose(SensorMonitor(model="pca").fit(mapped[:2000]).check(mapped[2000:]).rectified, expected)
