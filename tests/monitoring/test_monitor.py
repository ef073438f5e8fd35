import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from curved_plant import (
    DIRTY,
    EXPECTED_EVENTS,
    HEALTHY,
    NAMES,
    SMALL,
    N,
    create_frame,
    simulate_plant,
    summarize_events,
)
from scipy.signal import lfilter
from sklearn.utils.estimator_checks import parametrize_with_checks

import itnet
from itnet import SensorMonitor
from itnet.runtime import ModelFileError, Status

FIELDS = "score", "alarm", "status", "expected", "std", "contributions", "faulty", "missing", "changed", "rectified"


@pytest.fixture(scope="module")
def monitor():
    return SensorMonitor(**SMALL).fit(create_frame(simulate_plant(3000)))


@pytest.fixture(scope="module")
def findings(monitor):
    return monitor.check(DIRTY)


def test_each_fault_is_one_event_with_its_kind_time_and_size(findings):
    assert summarize_events(findings.events) == [(NAMES[sensor], kind) for sensor, kind in EXPECTED_EVENTS]
    spike, bias, drift, gap, _, frozen, beside_frozen = findings.events
    spans = [(event.start, event.end) for event in (spike, bias, gap, frozen, beside_frozen)]
    assert spans == [(100, 100), (300, 399), (900, 909), (1300, 1999), (1500, 1599)]
    assert 500 < drift.start < 560
    assert [event.size for event in (spike, bias, drift, beside_frozen)] == pytest.approx([30, -5, 12, 8], abs=0.8)
    assert [event for event in findings.events if event.ongoing] == [frozen]
    assert json.loads(json.dumps(gap.to_dict(), allow_nan=False))["size"] is None


def test_only_flagged_cells_and_gaps_change(findings):
    wrong = ~(DIRTY == HEALTHY)
    assert np.array_equal(findings.rectified[~findings.changed], DIRTY[~findings.changed])
    assert np.array_equal(findings.missing, np.isnan(DIRTY))
    assert findings.faulty[wrong & ~findings.missing].mean() > 0.95 and findings.changed[wrong].mean() > 0.85
    assert findings.changed[~wrong].mean() < 0.002
    assert np.sqrt(np.mean((findings.rectified - HEALTHY)[findings.changed] ** 2)) < 0.7
    assert np.array_equal(findings.alarm, findings.score > findings.limit)


def test_hindsight_repairs_whole_events_and_nothing_else(monitor, findings):
    cleaned, inside = monitor.check(DIRTY, hindsight=True), np.isnan(DIRTY)
    repairs = [event for event in cleaned.events if not event.note]
    assert summarize_events(repairs) == summarize_events(findings.events)
    assert (cleaned.faulty & ~cleaned.changed).sum() <= 3  # two rows at the manifold's edge are near the flag threshold
    for event in repairs:
        inside[event.start : event.end + 1, NAMES.index(event.sensor)] = True
    assert np.array_equal(cleaned.changed, inside) and not np.array_equal(findings.changed, inside)
    assert np.array_equal(cleaned.rectified[~inside], DIRTY[~inside])
    assert np.abs(cleaned.rectified - HEALTHY)[1300:1320].max() < 2


def test_false_alarms_during_sensor_drifts_rarely_become_process_events(monitor):
    rows, start_rows = simulate_plant(20_000, seed=4), range(100, 19_900, 100)
    for index, start_row in enumerate(start_rows):
        rows[start_row : start_row + 40, index % N] += np.linspace(1, 4, 40)
    process_event_count = sum(event.kind == "process" for event in monitor.check(rows).events)
    assert process_event_count < 0.12 * len(start_rows)


@pytest.mark.parametrize("count", [2, 3])
def test_several_sensors_at_once(monitor, count):
    rng, right = np.random.default_rng(count), []
    for _ in range(20):
        rows, sensors = HEALTHY[:60].copy(), np.sort(rng.choice(N, count, replace=False))
        rows[30:, sensors] += rng.choice([-1, 1], count) * rng.uniform(5, 20, count)
        right.append(np.array_equal(np.flatnonzero(monitor.check(rows).faulty[40]), sensors))
    assert np.mean(right) >= 0.8


@pytest.mark.parametrize("rate", [0.01, 0.05])
@pytest.mark.parametrize("gaps", [0, 0.4])
def test_false_alarms_are_near_the_rate_asked_for(rate, gaps):
    monitor = SensorMonitor(rate, time_ordered=False, **SMALL).fit(simulate_plant(4000, persistence=0))
    rows = simulate_plant(8000, seed=1, persistence=0)
    rows[np.random.default_rng(0).random(rows.shape) < gaps] = np.nan
    findings = monitor.check(rows)
    for alarms in (findings.alarm, findings.spe > findings.spe_limit, findings.t2 > findings.t2_limit):
        assert rate / 4 < alarms.mean() < 3 * rate


@pytest.mark.parametrize("reading_count", [1, 2, 3])
def test_rows_with_no_more_readings_than_components_rarely_alarm(monitor, reading_count):
    rows, rng = simulate_plant(1200, seed=5), np.random.default_rng(0)
    rows[::3][rng.random((400, N)).argsort(axis=1) >= reading_count] = np.nan
    assert monitor.check(rows).alarm[::3].mean() <= 0.02


def test_the_net_finds_what_the_linear_model_misses():
    history, rows = simulate_plant(3000, persistence=0)[:, :6], simulate_plant(1000, seed=1, persistence=0)[:, :6]
    truth = np.eye(6, dtype=bool)[np.arange(1000) % 6]
    net, linear = (SensorMonitor(time_ordered=False, model=m, n_components=2).fit(history) for m in ("itnet", "pca"))
    named = [(monitor.check(rows + 3 * truth).faulty == truth).all(axis=1).mean() for monitor in (net, linear)]
    assert net.nonlinear_ and not linear.nonlinear_ and named[0] > 1.25 * named[1]


def test_the_control_chart_is_that_of_the_plain_projection(monitor):
    findings, reducer = monitor.check(HEALTHY[:50]), monitor.model_.reducer
    errors = (HEALTHY[:50] - reducer.reconstruct(HEALTHY[:50])) / reducer.scaling.scale
    np.testing.assert_allclose(findings.spe, np.square(errors).sum(axis=1), rtol=0.01)
    np.testing.assert_allclose(findings.latent, reducer.transform(HEALTHY[:50]), atol=0.01)
    assert np.array_equal(findings.take([3, 7]).spe, findings.spe[[3, 7]])


@pytest.mark.parametrize("shutdown", [False, True])
def test_an_upset_is_reported_and_left_alone(monitor, shutdown):
    rows = HEALTHY[:500].copy()
    rows[200:300] = 0 if shutdown else rows[200:300] + 10 * (-1) ** np.arange(N)
    findings = monitor.check(rows)
    assert [(event.kind, event.start) for event in findings.events] == [("process", 200)]
    assert (findings.status[200:300] == Status.PROCESS).all() and not findings.changed[200:330].any()


def test_a_stalled_feed_alarms_and_flags_no_sensor(monitor):
    rows = HEALTHY[:500].copy()
    rows[200:300] = rows[200]
    findings = monitor.check(rows)
    assert [event.kind for event in findings.events] == ["process"]
    assert findings.alarm[210:300].all() and not findings.changed[200:320].any()


def test_a_new_regime_makes_the_model_stale_until_it_ends():
    rows = HEALTHY.copy()
    rows[200:1200] += 10 * (-1) ** np.arange(N)
    findings = SensorMonitor(stale_after=300, **SMALL).fit(simulate_plant(1500)).check(rows)
    assert [event.kind for event in findings.events if event.start_row < 1300] == ["process", "stale"]
    assert findings.alarm[200:500].all() and not findings.alarm[500:1200].any() and not findings.changed[200:1200].any()
    assert (findings.status[500:1200] == Status.STALE).all() and (
        findings.status[1300:] == Status.HEALTHY
    ).mean() > 0.95


def test_a_row_with_no_readings_is_never_healthy(monitor):
    rows = HEALTHY[:20].copy()
    rows[10] = np.nan
    findings = monitor.check(rows)
    assert findings.status[10] == Status.EMPTY and findings.alarm[10] and np.isnan(findings.score[10])
    assert np.isnan(findings.rectified[10]).all() and not findings.changed[10].any()


def add_extra_columns(rows, seed):
    """Columns 12 and 13 are twins that no other sensor sees, 14 is alone, 15 is constant and 16 is coarse."""
    rng = np.random.default_rng(seed)
    pair, lone = rng.normal(size=(2, len(rows), 1))
    twins = pair + 0.01 * rng.normal(size=(len(rows), 2))
    slow = np.round(2 * np.sin(np.arange(len(rows)) / 60))
    return np.column_stack([rows, twins, lone, np.ones(len(rows)), slow])


@pytest.mark.parametrize(
    "column, error, sensors, note",
    [(12, 0.3, {12, 13}, "cannot be told apart"), (14, 7, {14}, "no redundancy"), (15, 50, {15}, "protected")],
)
def test_the_note_gives_the_reason_not_to_repair(column, error, sensors, note):
    monitor = SensorMonitor(model="pca").fit(add_extra_columns(simulate_plant(2000), 0))
    rows = add_extra_columns(HEALTHY[:900], 1)
    rows[400:440, column] += error
    findings = monitor.check(rows)
    [event] = [event for event in findings.events if event.sensor >= N]  # in particular, 16 is not frozen
    assert (set(event.sensors), event.note) == (sensors, note)
    assert not findings.changed[400:440, N:].any()
    assert monitor.redundancy_[12] > 0.99 and monitor.redundancy_[14:16].max() < 0.2


def test_angles_are_found_and_their_wraps_are_not_faults():
    rng = np.random.default_rng(0)
    wind = np.cumsum(rng.normal(0, 8, 6000))
    rows = np.column_stack([(wind[:, None] + rng.normal(0, 2, (6000, 3))) % 360, simulate_plant(6000)[:, :6]])
    monitor = SensorMonitor(n_components=3, n_hidden=8).fit(rows[:4000])
    assert monitor.model_.reducer.angles.columns.tolist() == [0, 1, 2]
    dirty = rows[4000:].copy()
    dirty[1000:, 1] = (dirty[1000:, 1] + 40) % 360
    findings = monitor.check(dirty)
    assert summarize_events(findings.events) == [(1, "bias")] and findings.events[0].size == pytest.approx(40, abs=2)
    assert np.sqrt(np.mean(((findings.rectified - rows[4000:] + 180) % 360 - 180)[findings.changed] ** 2)) < 3.5
    assert findings.rectified[:, :3].min() >= 0 and findings.rectified[:, :3].max() <= 360


def test_a_jump_is_a_fault_but_not_across_a_hole_in_the_times():
    rng = np.random.default_rng(0)
    slow = np.sin(np.arange(3000) / 40) + 0.005 * rng.normal(size=3000)
    rows = np.column_stack([simulate_plant(3000), slow])
    monitor = SensorMonitor(model="pca").fit(rows, times=np.arange(3000))
    times = np.r_[0:250, 300:400]
    assert monitor.check(rows[times]).faulty[250, N] and not monitor.check(rows[times], times).faulty[:, N].any()


def test_a_stream_gives_the_batch_answers_and_resumes(monitor, tmp_path):
    frame, before = create_frame(DIRTY), pickle.dumps(monitor.model_)
    findings = monitor.check(frame)
    monitor.save(tmp_path / "model")
    live, verdicts = itnet.runtime.load(tmp_path / "model").stream(), []
    for k, time in enumerate(frame.index):
        if k in (350, 1303, 1550):
            live.save(tmp_path / "state")
            live = monitor.stream(resume=tmp_path / "state")
        verdicts.append(live.push([frame.iloc[k], DIRTY[k], dict(zip(NAMES, DIRTY[k]))][k % 3], time))
    for field in FIELDS:
        np.testing.assert_array_equal(
            [getattr(verdict, field) for verdict in verdicts], getattr(findings, field), field
        )
    ended = [event for verdict in verdicts for event in verdict.events if not event.ongoing]
    assert sorted(map(repr, ended + live.open_events)) == sorted(map(repr, findings.events))
    assert findings.events[0].start == frame.index[100] and findings.rectified.index.equals(frame.index)
    assert pickle.dumps(monitor.model_) == before


def test_blocks_threads_and_layouts_give_the_same_answers(monitor, findings):
    live = monitor.stream()
    assert np.array_equal(np.concatenate([live.check(part).score for part in np.array_split(DIRTY, 7)]), findings.score)
    with ThreadPoolExecutor(3) as pool:
        layouts = [np.asfortranarray(DIRTY), np.ma.masked_invalid(DIRTY), pd.DataFrame(DIRTY, None, NAMES)[NAMES[::-1]]]
        assert all(np.array_equal(other.score, findings.score) for other in pool.map(monitor.check, layouts))
    single = monitor.check(DIRTY.astype(np.float32))
    assert single.rectified.dtype == np.float32 and (single.faulty == findings.faulty).mean() > 0.999


def test_fit_and_hindsight_do_not_depend_on_the_thread_count():
    rng = np.random.default_rng(0)
    rows = np.hstack(
        [simulate_plant(800, seed) for seed in range(6)]
    )  # two groups of the autoregression, and five scan tasks
    rows[300:340, 5] += 8
    rows[rng.random(rows.shape) < 0.01] = np.nan
    first, second = (SensorMonitor(model="pca", n_threads=n).fit(rows).check(rows, hindsight=True) for n in (1, 3))
    assert np.array_equal(first.rectified, second.rectified) and np.array_equal(first.score, second.score)
    assert first.faulty[300:340, 5].mean() > 0.9


def test_one_check_keeps_no_state_for_the_next(monitor, findings):
    monitor.check(create_frame(DIRTY[:1550]))  # ends with a sensor frozen and another flagged
    again = pickle.loads(pickle.dumps(monitor)).check(DIRTY), monitor.check(DIRTY)
    for other in again:
        assert np.array_equal(other.score, findings.score) and repr(other.events) == repr(findings.events)


def test_events_use_a_frames_own_labels_and_numeric_times():
    frame, times = pd.DataFrame(DIRTY, columns=range(700, 700 + N)), 0.5 * np.arange(len(DIRTY))
    spike = SensorMonitor(model="pca").fit(frame, times=times).check(frame, times, hindsight=True).events[0]
    assert (spike.sensor, spike.start) == (701, 50.0)


def test_independent_rows_are_checked_alone():
    monitor = SensorMonitor(time_ordered=False, **SMALL).fit(simulate_plant(1000))
    order = np.random.default_rng(0).permutation(len(DIRTY))
    assert np.array_equal(monitor.check(DIRTY).rectified[order], monitor.check(DIRTY[order]).rectified)


def test_a_refused_row_leaves_the_stream_as_it_was(monitor, findings):
    live = monitor.stream()
    live.check(DIRTY[:350])
    infinite = np.where(np.arange(N) == 3, np.inf, 100)
    for refused, cause in [
        (lambda: live.push(infinite), "'s3' holds infinity"),
        (lambda: live.check([DIRTY[0], infinite]), "'s3' holds infinity in row 1"),
        (lambda: live.push(DIRTY[0, 1:]), "11 columns"),
        (lambda: live.push({"s0": 1, "typo": 2}), "typo"),
        (lambda: live.push(DIRTY[:2]), "one row"),
        (lambda: live.push(DIRTY[0], 5.0), "began with no times"),
    ]:
        with pytest.raises(ValueError, match=cause):
            refused()
    assert np.array_equal(live.check(DIRTY[350:]).score, findings.score[350:])


def test_a_state_fits_only_its_own_model(monitor, tmp_path):
    monitor.stream().save(tmp_path / "state")
    with pytest.raises(ModelFileError, match="different model"):
        SensorMonitor(model="pca").fit(HEALTHY).stream(resume=tmp_path / "state")


@parametrize_with_checks([SensorMonitor(n_components=1, n_hidden=2)])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_hindsight_keeps_good_readings_between_bursts(monitor):
    rows = HEALTHY.copy()
    rows[300:310, 2] += 30
    rows[335:345, 2] -= 30
    changed = monitor.check(rows, hindsight=True).changed[290:360, 2]
    assert (290 + np.flatnonzero(changed)).tolist() == [*range(300, 310), *range(335, 345)]


@pytest.mark.parametrize("bias", [3, -3])
def test_the_healthy_one_of_a_lone_pair_is_not_rewritten(bias):
    rng = np.random.default_rng(0)
    shared = lfilter([1], [1, -0.98], rng.normal(size=3000))
    rows = np.column_stack([simulate_plant(3000), shared[:, None] + rng.normal(0, 0.2, (3000, 2))])
    model, later = SensorMonitor(n_components=3, n_hidden=14).fit(rows[:2000]), rows[2000:].copy()
    later[300:500, N] += bias
    findings = model.check(later, hindsight=True)
    assert findings.faulty[300:500, N].mean() > 0.6
    assert not findings.changed[300:500, N + 1].any()


def test_a_gap_in_an_unknown_shutdown_stays_open(monitor):
    rows = HEALTHY.copy()
    rows[300:500] = 0
    rows[350:360, 3] = np.nan
    for hindsight in (False, True):
        assert np.isnan(monitor.check(rows, hindsight=hindsight).rectified[350:360, 3]).all()


def test_a_mild_upset_is_not_repaired(monitor):
    rng, rewritten = np.random.default_rng(0), []
    for _ in range(20):
        rows = HEALTHY[:400].copy()
        rows[100:300] += np.minimum(np.arange(200) / 30, 1)[:, None] * rng.normal(0, 0.5, N)
        rewritten.append(monitor.check(rows, hindsight=True).changed.any(axis=1)[100:300].mean())
    assert np.mean(rewritten) < 0.1


def test_a_change_that_grows_in_a_few_sensors_at_once_is_the_process(monitor):
    rng, kept, alone = np.random.default_rng(0), [], []
    for _ in range(20):
        rows = HEALTHY[:400].copy()
        rows[100:300, rng.choice(N, 3, replace=False)] += np.minimum(np.arange(200) / 80, 1)[:, None] * [6, -5, 7]
        findings = monitor.check(rows, hindsight=True)
        kept.append(findings.alarm[150:300].all() and not findings.changed[100:300].any())
        alone.append((findings.status[150:300] == Status.PROCESS).all())
    assert np.mean(kept) >= 0.9 and np.mean(alone) >= 0.5


@pytest.mark.parametrize("sentinel, dtype", [(-9999, float), (-999.9, np.float32), (65535, float)])
@pytest.mark.parametrize("hindsight", [False, True])
def test_sentinels_in_most_or_all_of_a_row_are_not_readings(sentinel, dtype, hindsight):
    rows = HEALTHY.astype(dtype)
    rows[300] = rows[500:560] = rows[900:940, :8] = sentinel
    findings = SensorMonitor(**SMALL).fit(rows).check(rows, hindsight=hindsight)
    assert (findings.status[[300, *range(500, 560)]] == Status.EMPTY).all() and np.isnan(
        findings.rectified[500:560]
    ).all()
    assert findings.changed[rows == dtype(sentinel)].all() and "process" not in {
        event.kind for event in findings.events
    }
    assert np.median(np.abs(findings.rectified - HEALTHY)[900:940, :8]) < 1


def test_a_reading_within_range_is_no_sentinel():
    history, rows = simulate_plant(3000) + 899, np.round(HEALTHY + 899)
    findings = SensorMonitor(model="pca").fit(np.round(history)).check(rows)
    assert (rows == 999).sum() > 100 and findings.changed[rows == 999].mean() < 0.02


@pytest.mark.parametrize("curved", [False, True])
def test_a_net_is_sized_in_full_only_where_its_curvature_pays(curved):
    rng = np.random.default_rng(0)
    rows = rng.uniform(-1, 1, (1000, 2 if curved else 10)) @ rng.normal(size=(2 if curved else 10, 20))
    rows = (np.sin(2.2 * rows + 3 * rng.normal(size=20)) if curved else rows) + 0.02 * rng.normal(size=rows.shape)
    monitor, linear = (SensorMonitor(model=model).fit(rows) for model in ("itnet", "pca"))
    assert linear.n_components_ > 6 and monitor.nonlinear_ == curved
    assert monitor.n_components_ <= 3 if curved else monitor.n_components_ == linear.n_components_
