"""What a monitor learns from training data that has faults, upsets or too little in it."""

import numpy as np
import pytest
from curved_plant import DIRTY, EXPECTED_EVENTS, HEALTHY, SMALL, N, simulate_plant, summarize_events
from scipy.signal import lfilter

from itnet import SensorMonitor
from itnet.runtime import Status


def test_a_dirty_history_shows_its_own_faults():
    assert summarize_events(SensorMonitor(**SMALL).fit(DIRTY).check(DIRTY).events) == EXPECTED_EVENTS


def test_dense_spikes_in_the_history_do_not_widen_the_limits():
    rng = np.random.default_rng(0)
    spikes = (rng.random(HEALTHY.shape) < 0.01) * rng.choice([-20, -8, 8, 20], HEALTHY.shape)
    findings = SensorMonitor(**SMALL).fit(HEALTHY + spikes).check(HEALTHY + spikes)
    is_only_spike = (spikes != 0) & ((spikes != 0).sum(axis=1, keepdims=True) == 1)  # two at once are not repaired
    assert findings.faulty[spikes != 0].mean() > 0.9 and findings.changed[is_only_spike].mean() > 0.9
    assert findings.changed[spikes == 0].mean() < 0.002


def test_an_upset_in_the_history_does_not_widen_the_thresholds():
    history = simulate_plant(3000)
    history[1000:1150] += np.random.default_rng(0).normal(0, 8, N)
    monitor = SensorMonitor(**SMALL).fit(history)
    assert (2, "bias") in summarize_events(monitor.check(DIRTY).events)
    findings = monitor.check(history)
    assert not findings.changed[1000:1150].any()


def test_a_long_history_is_sampled_in_all_its_states():
    rng = np.random.default_rng(0)
    states = np.sin(np.arange(150_000)[:, None] / [398, 1733])
    rows = np.tanh(states @ rng.normal(size=(2, 8))) + 0.01 * rng.normal(size=(len(states), 8))
    assert SensorMonitor(**SMALL).fit(rows).check(rows).alarm.mean() < 0.03


@pytest.mark.parametrize(
    "rows, times, cause",
    [
        (HEALTHY[:5], None, "too few rows"),
        (HEALTHY[:, :1], None, "one column"),
        (np.zeros((12, 2001)), None, "limit is 2000"),
        (np.broadcast_to(0.0, (10**9, 10**5)), None, "limit is 2000"),
        (np.broadcast_to(0.0, (10**10, 2)), None, "limit is 1,000,000,000"),
        (HEALTHY, np.random.default_rng(0).permutation(2000), "oldest first"),
        (HEALTHY, np.arange(5), "2000 rows"),
        (HEALTHY, np.r_[np.nan, 1:2000], "row 0 has no time"),
    ],
)
def test_bad_histories_are_refused(rows, times, cause):
    with pytest.raises(ValueError, match=cause):
        SensorMonitor().fit(rows, times=times)


@pytest.mark.filterwarnings("ignore:no readings in")
@pytest.mark.parametrize("seed", range(12))
def test_degenerate_histories_give_finite_results(seed):
    rng = np.random.default_rng(seed)
    rows = simulate_plant(int(rng.choice([12, 40, 300])), seed)[:, : rng.integers(3, N)] * 10.0 ** rng.integers(-6, 7)
    rows[:, 0] = [rows[:, 1], 7, np.nan, np.sign(rows[:, 1] - np.median(rows[:, 1]))][seed % 4]
    rows[:, 1:][rng.random(rows[:, 1:].shape) < 0.1 * (seed % 3)] = np.nan
    monitor = SensorMonitor(time_ordered=seed < 9, n_components=1, n_hidden=3).fit(rows)
    rows[5, 2], rows[7] = 1e300, np.nan
    findings = monitor.check(rows, hindsight=bool(seed % 2))
    assert np.isfinite(findings.rectified[findings.status != Status.EMPTY, 1:]).all()
    assert (findings.std[:, 1:] > 0).all() and findings.alarm[[5, 7]].all()
    assert np.isfinite(findings.score[findings.status != Status.EMPTY]).all() and len(findings.spe) == len(rows)


@pytest.mark.parametrize("first", [2700, 2000])
def test_a_sensor_that_dies_at_zero_is_found_in_its_own_history(first):
    rows = simulate_plant(3000)
    rows[first:, 2] = 0
    findings = SensorMonitor(**SMALL).fit(rows).check(rows, hindsight=True)
    assert findings.changed[first:, 2].all()
    assert findings.changed.sum() < 1.05 * (3000 - first)


def test_frequent_errors_of_one_size_are_not_learned_as_a_tail():
    rows, struck = simulate_plant(3000), np.random.default_rng(0).random(3000) < 0.05
    rows[struck, 2] += 15
    assert SensorMonitor(time_ordered=False, **SMALL).fit(rows).check(rows).faulty[struck, 2].mean() > 0.9


@pytest.mark.parametrize("last, size, persistence", [(1200, 10, 0), (2200, 4, 0), (1600, 10, 0.6)])
def test_a_sensor_that_turns_noisy_is_found_in_its_own_history(last, size, persistence):
    clean = simulate_plant(3000)
    rows = clean.copy()
    noise = np.random.default_rng(0).normal(0, size, last - 1000)
    rows[1000:last, 2] += lfilter([np.sqrt(1 - persistence**2)], [1, -persistence], noise)
    monitor = SensorMonitor(**SMALL).fit(rows)
    findings = monitor.check(rows, hindsight=True)
    worst = max(findings.events, key=lambda event: event.severity)
    assert (worst.sensor, worst.kind) == (2, "spike") and abs(worst.size) == pytest.approx(size, rel=0.25)
    assert np.std((findings.rectified - clean)[1000:last, 2]) < 0.6
    assert (2, "bias") in summarize_events(monitor.check(DIRTY).events)


@pytest.mark.parametrize("stops", [[(1000, 1700)], [(500, 600), (1500, 1600), (2500, 2600)]])
def test_long_or_repeated_shutdowns_are_not_learned(stops):
    rows = simulate_plant(3000)
    for first, last in stops:
        rows[first:last] *= np.exp(-np.arange(last - first) / 10)[:, None]
    rows += np.random.default_rng(0).normal(0, 0.05, rows.shape)
    findings = SensorMonitor(**SMALL).fit(rows).check(rows, hindsight=True)
    for first, last in stops:
        assert (findings.status[first + 5 : last] == Status.PROCESS).all() and not findings.changed[
            first + 5 : last
        ].any()


def test_a_sentinel_may_fill_most_of_a_history():
    rows = HEALTHY.copy()
    rows[100:1400, 2] = -9999
    findings = SensorMonitor(**SMALL).fit(rows).check(rows, hindsight=True)
    assert summarize_events(event for event in findings.events if not event.note) == [(2, "frozen")]
    assert np.median(np.abs(findings.rectified - HEALTHY)[100:1400, 2]) < 0.5
