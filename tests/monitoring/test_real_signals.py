"""Real signals that resemble faults are kept, while faults in the same sensors are repaired."""

import numpy as np
import pytest
from plants import simulate_process, simulate_sensors
from scipy.signal import lfilter

from itnet import SensorMonitor
from itnet.runtime.monitoring.extremes import BLOCK_ROWS, find_repeated_maxima

ROW_COUNT, TRAINING_ROW_COUNT = 6000, 4000
ROWS = np.arange(ROW_COUNT)


def simulate_pump(rng):
    is_running = np.cumsum(rng.random(ROW_COUNT) < 0.008) % 2
    return 5 + is_running * rng.uniform(7, 9, ROW_COUNT)[ROWS // 400] + 0.2 * simulate_process(rng, ROW_COUNT, 0.9)


def simulate_analyser(rng):
    return rng.normal(20, 1, ROW_COUNT)[ROWS // 6]


def simulate_battery(rng):
    is_charging = (rng.random(ROW_COUNT) < 0.35)[ROWS // 60]
    return 24 + 2 * is_charging + lfilter([0.02], [1, -0.96], is_charging) + rng.normal(0, 0.01, ROW_COUNT)


def simulate_batch_tank(rng):
    return np.cumsum(0.06 + 0.01 * simulate_process(rng, ROW_COUNT)) % 9 + rng.normal(0, 0.05, ROW_COUNT)


def fit_monitor(frame):
    return SensorMonitor(model="pca").fit(frame)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("simulate", [simulate_pump, simulate_analyser, simulate_battery, simulate_batch_tank])
def test_usual_jumps_are_kept_and_a_larger_offset_is_repaired(simulate, seed):
    frame = simulate_sensors(ROW_COUNT, seed=seed).assign(signal=simulate(np.random.default_rng(seed)))
    assert not fit_monitor(frame).check(frame, hindsight=True).changed["signal"].any()

    monitor, later = fit_monitor(frame[:TRAINING_ROW_COUNT]), frame[TRAINING_ROW_COUNT:].copy()
    later.iloc[1003:1043, -1] += 8 * frame["signal"].std()
    changed_rows = np.flatnonzero(monitor.check(later, hindsight=True).changed["signal"])
    assert changed_rows.tolist() == list(range(1003, 1043))


def test_usual_jumps_stay_usual_after_an_update_that_has_none():
    rng, frame = np.random.default_rng(0), simulate_sensors(ROW_COUNT)
    frame["flow"] = simulate_pump(rng)
    idle = simulate_sensors(3000, seed=1).assign(flow=5 + 0.2 * simulate_process(rng, 3000, 0.9))
    monitor = fit_monitor(frame[:TRAINING_ROW_COUNT]).partial_fit(idle)
    idle.iloc[1000:1100, -1] += 8
    assert not monitor.check(idle, hindsight=True).changed.any(axis=None)


def test_jumps_between_joined_periods_are_not_paired_into_a_bias():
    """The training rows have no jump, so only the other jumps in the checked rows show that these are real."""
    rng, frame = np.random.default_rng(0), simulate_sensors(ROW_COUNT).reset_index(drop=True)
    frame["pressure"] = 1000 + simulate_process(rng, ROW_COUNT, 0.999)
    monitor, paired = fit_monitor(frame[:2000]), frame[2000:].copy()
    paired.iloc[300:400, -1] += 1
    joined = paired.copy()
    joined.iloc[1000:2000, -1] -= 1
    joined.iloc[2800:3600, -1] += 1
    assert monitor.check(paired, hindsight=True).changed["pressure"].iloc[300:400].all()
    result = monitor.check(joined, hindsight=True)
    assert not result.changed.any(axis=None) and "usual for this sensor" in {event.note for event in result.events}


@pytest.mark.parametrize("rise_rows", [1, 10])
def test_disturbance_that_fades_is_only_flagged(rise_rows):
    frame, age = simulate_sensors(3000), np.arange(700)
    frame.iloc[2300:, 2] += 6 * (np.exp(-age / 40) - np.exp(-(age + 1) / rise_rows))
    result = fit_monitor(frame[:2000]).check(frame[2000:], hindsight=True)
    assert result.faulty["s2"].iloc[310:360].all() and not result.changed.any(axis=None)
    assert max(result.events, key=lambda event: event.severity).note == "it faded gradually"


def test_sawtooth_that_is_too_slow_for_the_training_rows_is_kept():
    noise = np.random.default_rng(0).normal(0, 0.01, ROW_COUNT)
    frame = simulate_sensors(ROW_COUNT).assign(pressure_drop=(ROWS % 900 / 900) ** 2 + noise)
    assert not fit_monitor(frame[:2000]).check(frame[2000:], hindsight=True).changed.any(axis=None)


def test_recurring_bias_of_a_redundant_sensor_is_repaired_in_its_own_history():
    truth = simulate_sensors(ROW_COUNT)
    is_biased = ROWS % 800 // 40 == 10
    frame = truth.assign(s1=truth["s1"] + is_biased)
    result = fit_monitor(frame).check(frame, hindsight=True)
    assert result.changed["s1"][is_biased].all() and np.abs(result.rectified - truth).max(axis=None) < 0.3


@pytest.mark.parametrize("hindsight", [False, True])
def test_idle_sensor_whose_zero_has_shifted_is_kept(hindsight):
    frame = simulate_sensors(3000)
    flow = np.maximum(frame["s0"] - 50, 0) * np.random.default_rng(0).normal(1, 0.02, 3000)
    frame["flow"] = flow + 0.01 * (np.arange(3000) >= 2000)
    result = fit_monitor(frame[:2000]).check(frame[2000:], hindsight=hindsight)
    assert not result.changed["flow"][flow[2000:] == 0].any()


@pytest.mark.parametrize("missing_rows", [[0], [1], [12], [12, 30], [38], [39], [40], [38, 40], range(15, 25)])
def test_bias_is_repaired_whole_wherever_a_gap_interrupts_it(missing_rows):
    truth = simulate_sensors(2400, 10)
    later = truth[2000:].copy()
    later.iloc[200:240, 4] += 4
    later.iloc[[200 + row for row in missing_rows], 4] = np.nan
    result = fit_monitor(truth[:2000]).check(later, hindsight=True)
    assert np.abs(result.rectified - truth[2000:]).max(axis=None) < 0.5
    assert not result.faulty.drop(columns="s4").iloc[195:245].any(axis=None)


def test_turbulence_that_loosens_a_relation_is_not_repaired_but_a_noisy_sensor_is():
    rng = np.random.default_rng(0)
    signal = lfilter([0.3], [1, -0.95], rng.normal(size=(4000, 1)), axis=0) + 0.3 * rng.normal(size=(4000, 1))
    rows = signal + 0.02 * rng.normal(size=(4000, 5))
    monitor, turbulent, noisy = (
        SensorMonitor(n_components=1, model="pca").fit(rows[:3000]),
        rows[3000:].copy(),
        rows[3000:].copy(),
    )
    turbulent[400:550, 0] += 0.15 * rng.normal(size=150)
    noisy[400:550, 0] += rng.normal(size=150)
    findings = monitor.check(turbulent, hindsight=True)
    assert findings.faulty[400:550, 0].mean() > 0.9 and findings.changed[400:550].mean() < 0.02
    assert monitor.check(noisy, hindsight=True).changed[400:550, 0].mean() > 0.9


def test_a_gap_within_a_bias_does_not_flag_other_sensors():
    rng = np.random.default_rng(0)
    states = lfilter([0.2], [1, -0.95], rng.normal(size=(5000, 6)), axis=0)
    rows = states @ rng.normal(size=(6, 30)) + 0.02 * rng.normal(size=(5000, 30))
    faulty, is_biased = rows[3000:].copy(), np.zeros((2000, 30), bool)
    for sensor, start in enumerate(range(200, 2000, 200)):
        is_biased[start : start + 40, sensor], faulty[start + 5 + 3 * sensor, sensor] = True, np.nan
    faulty += 2 * rows.std(axis=0) * is_biased
    findings = SensorMonitor(model="pca").fit(rows[:3000]).check(faulty, hindsight=True)
    assert findings.changed[is_biased].mean() > 0.95
    assert findings.faulty[~is_biased].sum() < 10


def test_repeated_maxima_count_each_block_once():
    values = np.random.default_rng(0).normal(size=(12 * BLOCK_ROWS, 3))
    values[:10, 0], values[:, 1] = -100, np.nan
    expected = np.sort(np.nan_to_num(np.abs(values)).reshape(12, BLOCK_ROWS, 3).max(axis=1), axis=0)[[-3, -9]]
    np.testing.assert_array_equal(find_repeated_maxima(values), expected)
    assert not find_repeated_maxima(values[: 2 * BLOCK_ROWS]).any()
