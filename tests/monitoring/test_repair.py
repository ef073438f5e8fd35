"""What the monitor repairs, what it only flags, and what it leaves alone, on small simulated plants."""

import numpy as np
import pandas as pd
import pytest
from plants import simulate_process, simulate_sensors

from itnet import SensorMonitor
from itnet.runtime.monitoring.hindsight import _has_moved
from itnet.runtime.monitoring.intervals import Interval, Signature


def check_own_rows(frame):
    return SensorMonitor(model="pca").fit(frame).check(frame, hindsight=True)


def check_later_rows(frame, n_training_rows, hindsight=True):
    return SensorMonitor(model="pca").fit(frame[:n_training_rows]).check(frame[n_training_rows:], hindsight=hindsight)


@pytest.mark.parametrize("kind", ["offset", "noise", "spike", "zero"])
def test_abrupt_fault_is_repaired_without_redundancy(kind):
    rng, frame = np.random.default_rng(0), simulate_sensors(2600)
    frame["lone"] = truth = 30 + simulate_process(rng, 2600, 0.995)
    rows = slice(2200, 2202 if kind == "spike" else 2260)
    errors = {"noise": rng.normal(0, 1.5, 60), "zero": -truth[rows]}.get(kind, 3)
    frame.iloc[rows, -1] += errors
    result = check_later_rows(frame, 2000)
    before, after = (np.abs(values["lone"][-600:] - truth[2000:]).sum() for values in (frame, result.rectified))
    assert after < 0.4 * before and [event.sensor for event in result.events if not event.note] == ["lone"]


def test_drift_that_ends_abruptly_is_repaired_from_its_start():
    frame = simulate_sensors(2600)
    truth = frame["s3"].to_numpy(copy=True)
    frame.iloc[2200:2300, 3] += np.linspace(0, 6, 100)
    assert np.abs(check_later_rows(frame, 2000).rectified["s3"] - truth[2000:]).max() < 0.6


def test_lasting_step_without_redundancy_is_kept():
    frame = simulate_sensors(3000)
    frame["lone"] = 30 + simulate_process(np.random.default_rng(0), 3000, 0.995) + 3 * (np.arange(3000) >= 2200)
    assert not check_later_rows(frame, 2000).changed["lone"].any()


def test_channels_of_a_dead_instrument_are_flagged():
    rng, frame = np.random.default_rng(0), simulate_sensors(2500, 3)
    speed = 8 + 2 * simulate_process(rng, 2500)
    for name in "abc":
        frame[f"{name}_mean"], frame[f"{name}_max"] = (k * speed + rng.normal(0, 0.1, 2500) for k in (1, 1.4))
    frame.iloc[1800:2100, 5:7] = 0
    result = check_own_rows(frame)
    assert result.faulty.iloc[1800:2100, 5:7].all(axis=None) and result.changed.iloc[:, 7:].mean(axis=None) < 0.002


def test_most_sensors_at_zero_are_flagged_and_the_others_kept():
    frame = simulate_sensors(2000, 10)
    frame.iloc[900:950, 3:] = 0
    result = check_own_rows(frame)
    assert result.faulty.iloc[900:950, 3:].all(axis=None) and not result.changed.iloc[:, :3].any(axis=None)


@pytest.mark.parametrize("hindsight", [False, True])
def test_readings_at_rest_and_at_a_new_limit_are_kept(hindsight):
    rng, frame = np.random.default_rng(0), simulate_sensors(3000)
    demand = frame["s0"].to_numpy() - frame["s0"].mean()
    frame["load"] = np.maximum(demand, 0) * rng.normal(1, 0.02, 3000)
    frame["power"] = 20 + demand + rng.normal(0, 0.05, 3000)
    frame["power"] = frame["power"].clip(upper=frame["power"][:2000].quantile(0.995))
    frame.iloc[2400:2500, :6] += 6 * np.sin(np.linspace(0, np.pi, 100))[:, None]
    result, later = check_later_rows(frame, 2000, hindsight), frame[2000:]
    assert not result.changed["load"][later["load"] == 0].any()
    assert not result.changed["power"][later["power"] == later["power"].max()].any()


def test_control_loop_is_kept_when_its_valve_fails():
    rng, frame = np.random.default_rng(0), simulate_sensors(2300)
    set_point, load = 50.0 + np.arange(2300) // 120 % 2, frame["s0"].to_numpy() - frame["s0"].mean()
    value, output, integral = np.full(2300, 50.0), np.zeros(2300), 0.0
    for t in range(1, 2300):
        cooling = output[t - 1] if t < 2150 else -30
        value[t] = 0.6 * value[t - 1] + 0.4 * (50 + 0.3 * (load[t] - cooling)) + rng.normal(0, 0.03)
        integral = np.clip(integral + value[t] - set_point[t], -50, 50)
        output[t] = np.clip(integral + 2 * (value[t] - set_point[t]), -50, 50)
    frame = frame.assign(value=value, set_point=set_point, output=output)
    monitor = SensorMonitor(model="pca").fit(frame[:2000])
    result = monitor.check(frame[2000:], hindsight=True)
    assert monitor.roles_[-2:] == ("set point", "control loop")
    assert result.alarm[150:].mean() > 0.9 and not result.changed.iloc[:, -3:].any(axis=None)


def test_excursion_that_several_sensors_record_is_kept():
    rng, frame = np.random.default_rng(0), simulate_sensors(2000, 9)
    pressure = 0.1 * frame["s4"].to_numpy()
    pressure[1200:1203] += [2, 3, 1]
    frame[["p1", "p2", "p3"]] = pressure[:, None] + rng.normal(0, 0.02, (2000, 3))
    result = check_own_rows(frame)
    assert result.alarm[1200:1203].all() and not result.changed[1200:1203].any(axis=None)


@pytest.mark.parametrize("n_training_rows", [1200, 3000])
def test_lasting_offset_between_twins_stays_flagged(n_training_rows):
    rng, frame = np.random.default_rng(1), simulate_sensors(3000)
    frame[["a", "b"]] = simulate_process(rng, 3000, 0.99)[:, None] + rng.normal(0, 0.04, (3000, 2))
    frame.iloc[1900:, -1] += 1
    result = SensorMonitor(model="pca").fit(frame[:n_training_rows]).check(frame, hindsight=True)
    assert result.faulty["b"][1900:].mean() > 0.95 and not result.changed["a"].any()


def test_rounding_after_a_precise_history_does_not_alarm():
    rng, frame = np.random.default_rng(0), simulate_sensors(3000)
    frame["fine"] = 0.003 * frame["s2"] + rng.normal(0, 1e-4, 3000)
    frame["switch"] = (simulate_process(rng, 3000, 0.9) > 0) + rng.normal(0, 1e-5, 3000)
    assert SensorMonitor(model="pca").fit(frame[:2000]).check(frame[2000:].round(2)).alarm.mean() < 0.05


def test_bias_in_a_coarse_sensor_is_repaired():
    frame = simulate_sensors(2600)
    frame["s2"] = coarse = 4 * (frame["s2"] / 4).round()
    frame.iloc[2300:2400, 2] += 16
    assert np.abs(check_later_rows(frame, 2000).rectified["s2"] - coarse[2000:]).max() < 4


def test_healthy_sensors_with_half_of_their_cells_missing_are_not_flagged():
    frame = simulate_sensors(3000)
    assert check_own_rows(frame.mask(np.random.default_rng(0).random(frame.shape) < 0.5)).faulty.sum(axis=None) <= 5


def test_recurring_error_constant_is_flagged():
    rng, frame = np.random.default_rng(0), simulate_sensors(3000)
    is_error = np.repeat(rng.random(750) < 0.04, 4)
    frame["probe"] = np.where(is_error, 127.5, 20 + simulate_process(rng, 3000))
    faulty = check_later_rows(frame, 2000).faulty["probe"]
    assert faulty[is_error[2000:]].all() and faulty[~is_error[2000:]].mean() < 0.02


@pytest.mark.parametrize("low, overshoot", [(-180, 0), (0, 0.2)])
def test_direction_is_filled_across_its_wrap(low, overshoot):
    rng, frame = np.random.default_rng(0), simulate_sensors(3000, 4)
    direction = 40 * simulate_process(rng, 3000, 0.8)
    frame[["vane_1", "vane_2"]] = (direction[:, None] + rng.normal([0, 30], 2, (3000, 2))) % 360 + low
    frame.iloc[frame["vane_1"].argmax(), -2] = low + 360 + overshoot
    rows = np.flatnonzero(np.abs(direction) < 5)[::5]
    frame.iloc[rows, -2] = np.nan
    errors = check_own_rows(frame).rectified["vane_1"].to_numpy()[rows] - low - direction[rows]
    assert np.abs((errors + 180) % 360 - 180).max() < 15


def test_column_order_and_row_direction_do_not_change_the_repairs():
    frame = simulate_sensors(1500, 8)
    frame.iloc[300:360, 1] += 2
    frame.iloc[800:900, 5] += np.linspace(0, 3, 100)
    expected = SensorMonitor(n_components=2, n_hidden=4).fit(frame).check(frame, hindsight=True).changed
    flipped = frame.iloc[::-1, ::-1]
    actual = SensorMonitor(n_components=2, n_hidden=4).fit(flipped).check(flipped, hindsight=True).changed
    assert expected.sum(axis=None) > 130 and (actual.iloc[::-1, ::-1] != expected).sum(axis=None) < 10


def test_counter_and_switch_are_recognized_and_kept():
    rng, frame = np.random.default_rng(0), simulate_sensors(3000)
    frame["total"], frame["running"] = np.cumsum(frame["s0"]) % 100_000, 1.0 * (simulate_process(rng, 3000) > 0)
    frame["fixed"], frame["unused"] = 5.0, np.nan
    with pytest.warns(UserWarning, match="no readings"):
        monitor = SensorMonitor(model="pca").fit(frame[:2000])
    result = monitor.check(frame[2000:], hindsight=True)
    assert monitor.roles_[5:] == ("measurement", "counter", "switch", "constant", "empty")
    assert result.alarm.mean() < 0.03
    pd.testing.assert_frame_equal(result.rectified.iloc[:, 6:], frame.iloc[2000:, 6:])


def simulate_controlled_plant(sensor_error, relation_change):
    """Return a temperature that holds each level for 250 rows, and six sensors that depend on it."""
    rng, frame = np.random.default_rng(0), simulate_sensors(3000)
    temperature = 500 + np.tile([0, 20, -10, 10], 3).repeat(250)
    frame += np.outer(temperature + relation_change, [0.5, -0.5, 0.4, -0.3, -0.5, 0.6])
    return frame.assign(temperature=temperature + sensor_error + rng.normal(0, 0.05, 3000))


@pytest.mark.parametrize("hindsight", [False, True])
@pytest.mark.parametrize("stop, rise_rows", [(2400, 1), (3000, 1), (3000, 100)])
def test_residual_is_repaired_only_if_the_reading_moved(stop, rise_rows, hindsight):
    change = np.where(np.arange(3000) < stop, 5 * np.clip((np.arange(3000) - 2299) / rise_rows, 0, 1), 0)
    monitor = SensorMonitor(model="pca").fit(simulate_controlled_plant(0, 0)[:2000])
    kept, repaired = (
        monitor.check(simulate_controlled_plant(*changes)[2000:], hindsight=hindsight)
        for changes in [(0, change), (-change, 0)]
    )
    assert kept.faulty["temperature"][change[2000:] == 5].mean() > 0.9 and not kept.changed.any(axis=None)
    assert rise_rows > 1 or "the reading did not move" in {event.note for event in kept.events}
    assert repaired.changed["temperature"][change[2000:] == 5].mean() > 0.9


@pytest.mark.parametrize("hindsight", [False, True])
def test_estimates_are_negative_only_after_negative_readings(hindsight):
    rng, frame = np.random.default_rng(0), simulate_sensors(3000)
    level = np.exp(0.8 * simulate_process(rng, 3000))
    level[2300:2400] *= np.linspace(1, 0, 100)
    level[2400:2450], level[2450:2700] = 0, level[2450:2700] * np.linspace(0, 1, 250)
    frame[["a", "b"]] = level[:, None] + rng.normal(0, 0.05, (3000, 2))
    frame["amount"] = np.abs(level + rng.normal(0, 0.05, 3000))
    monitor, biased, signed = SensorMonitor(model="pca").fit(frame[:2000]), frame[2000:].copy(), frame[2000:].copy()
    biased.iloc[350:500, -1] += 3 + rng.normal(0, 0.05, 150)
    result = monitor.check(biased, hindsight=hindsight)
    assert result.changed["amount"][400:450].all() and result.rectified["amount"].min() == 0

    signed.iloc[:, -3:] -= np.clip(np.arange(1000) / 300, 0, 1)[:, None]
    signed.iloc[420:430, -1] = np.nan
    assert monitor.check(signed, hindsight=hindsight).rectified["amount"][420:430].to_numpy() == pytest.approx(
        -1, abs=0.3
    )


def test_sensor_is_not_flagged_while_its_exact_twin_is_missing():
    rng, frame = np.random.default_rng(0), simulate_sensors(3000)
    frame["a"] = truth = rng.normal(size=3000)
    frame["b"] = 2 * truth + rng.normal(0, 1e-4, 3000)
    frame.iloc[2010::20, -1] = np.nan
    result = check_later_rows(frame, 2000, hindsight=False)
    assert result.faulty["a"].mean() < 0.01 and result.std["a"][10::20].median() == pytest.approx(1, rel=0.2)
    assert np.abs(result.rectified["b"] - 2 * truth[2000:]).max() < 0.01


@pytest.mark.parametrize(("last_readings", "is_drift"), [([356, 358], False), ([356, 204], False), ([196, 198], True)])
def test_a_wrap_or_a_spike_is_not_the_abrupt_end_of_a_drift(last_readings, is_drift):
    frame = simulate_sensors(600).assign(azimuth=np.arange(600) * 2.0 % 360)
    model = SensorMonitor(model="pca", angles=["azimuth"]).fit(frame).model_.detector_model
    X, size = frame.to_numpy(copy=True), -160 / model.profiles.scaling.scale[6]
    X[178:180, 6] = last_readings  # the next reading is 0
    ramp = Interval(sensor=6, start=80, stop=180, signature=Signature.RAMP, size=size, score=100)
    assert _has_moved(model, model.create_detector().rules, X, ramp) == is_drift
