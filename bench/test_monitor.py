"""SensorMonitor, with default settings, against the usual fault detectors."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
from scipy.signal import lfilter
from sklearn.metrics import balanced_accuracy_score, f1_score, jaccard_score

import itcore
from bench.monitor_protocol import (
    compute_scores,
    find_repaired_cells,
    fit_default_monitor,
    format_scores,
    load_array,
    load_split,
)
from bench.rivals.fault_detection import Autoencoder, HampelMonitor, Mahalanobis, Pca, ReconstructionMonitor
from bench.shapes import generate_plant_data
from bench.time_series_protocols import RECORDS, load_record
from itnet import SensorMonitor
from itnet.datasets import air_heater

SHUTDOWN = slice("2017-12-31 05:20", "2017-12-31 09:50")
SKAB_HISTORY_ROWS = 400
BIAS_ROWS, BIAS_PERIOD = 100, 500


def get_records(full):
    return RECORDS if full else RECORDS[:1]


def test_forward_protocol(data, full, record):
    """Fit on the first half of each record, and check up to 20,000 rows of the second; the mean of three seeds.

    Every 200 rows get one fault in one sensor: a zero, a freeze, a bias of 2 standard deviations, a drift to 3 or
    noise of 1, for 30 to 119 rows, or a spike of 5 for 1 to 3 rows. "Error left" is the absolute error of all readings
    after repair over that before, each capped at 5 standard deviations; above 1, repair did harm. "Recall" is the
    fraction flagged of the cells that a fault moved by over half a standard deviation, averaged over the six kinds.
    "Overwritten" (readings) and "alarms" (rows) are measured without injected faults. Probable real freezes are not
    scored. met_mast is used without its labelled cells and angles, and batadal without its attacks.

    The rivals are not tuned: each limit is the 99th percentile of the history's rows. PCA (Q, 90% of the variance) and
    the Mahalanobis distance flag the sensor with the largest reconstruction-based contribution, and reconstruct it if
    that clears the alarm. The Hampel filter has a centred window of 21 rows. Its flat-line rule flags constant runs
    longer than any in the history, except at a sensor's rest value, and reconstructs them from the other sensors.
    The monitor's defaults were chosen with these records, Tennessee Eastman, SKAB and BATADAL in view.
    """
    scores = {}
    for name in get_records(full):
        split, monitor = load_split(data, name), fit_default_monitor(data, name)
        checks = {
            "SensorMonitor, hindsight": partial(monitor.check, hindsight=True),
            "SensorMonitor, live": monitor.check,
            "Hampel and flat line": HampelMonitor(split.history).check,
            "PCA": ReconstructionMonitor(Pca, split.history).check,
            "Mahalanobis distance": ReconstructionMonitor(Mahalanobis, split.history).check,
        }
        for method, check in checks.items():
            scores.setdefault(method, {})[name] = compute_scores(check, split, range(3 if full else 1))
    for method, by_record in scores.items():
        table = np.array(list(by_record.values()))
        worst = np.where([False, True, False, False], table.min(axis=0), table.max(axis=0))  # low recall is worse
        for statistic, row in {"mean": table.mean(axis=0), "median": np.median(table, axis=0), "worst": worst}.items():
            record("Forward protocol", method=method, statistic=statistic, **format_scores(row))
    for name in get_records(full):
        for method, by_record in scores.items():
            record("Forward protocol, by record", data=name, method=method, **format_scores(by_record[name]))


def test_tennessee_eastman(data, full, record):
    """Fit on d00; the mean over the 18 faults other than 3, 9 and 15; each limit at the tenth-highest score of d00_te.

    "Lags and smoothing" is the best on the test faults of 0, 1 and 2 lags, with the monitor's smoothing rate of 0.1.
    The last column is the share of d00_te that alarms at the monitor's own limit. The monitor's constants were chosen
    with this set and the other real sets in view.
    """
    with np.load(data / "sensors" / "tennessee_eastman.npz") as runs:
        history, healthy = runs["d00"], runs["d00_te"]
        faults = [runs[f"d{k:02d}_te"] for k in range(1, 22) if k not in (3, 9, 15)]

    def compute_rates(score):
        alarms = np.array([score(run) for run in faults]) > np.sort(score(healthy))[-10]
        return round(100 * alarms[:, 160:].mean(), 1), round(100 * alarms[:, :160].mean(), 1)

    def add_row(method, detected, before, own=None):
        columns = {"detected, %": detected, "alarms before the fault, %": before, "alarms at its own limit, %": own}
        record("Fault detection: Tennessee Eastman", method=method, **columns)

    for name, kind in {"PCA's Q": Pca, "Autoencoder": Autoencoder, "Mahalanobis distance": Mahalanobis}.items():
        models = [kind(history, lags) for lags in range(3 if full else 1)]
        add_row(name, *compute_rates(models[0].score))
        add_row(f"{name}, lags and smoothing", *max(compute_rates(lambda X, m=m: m.score(X, 0.1)) for m in models))
    for name, model in {"SensorMonitor on MaskedPCA": "pca", "SensorMonitor": "itnet"}.items():
        monitor = SensorMonitor(model=model).fit(history)
        alarm_percent = round(100 * monitor.check(healthy).alarm.mean(), 1)
        add_row(name, *compute_rates(lambda X, m=monitor: m.check(X).score), alarm_percent)


def test_skab(data, full, record):
    """SKAB's 34 runs: fit on each run's first 400 rows, and score the live `alarm` on the rest, pooled over the runs.

    The best F1 on SKAB's leaderboard is 0.78. The monitor's defaults were chosen with this set in view.
    """
    values, runs, labels = (load_array(data, "skab", key) for key in ("X", "run", "labels"))
    alarms, anomalies = [], []
    for run in np.unique(runs)[:: 1 if full else 12]:
        history, test = np.split(values[runs == run], [SKAB_HISTORY_ROWS])
        alarms.append(SensorMonitor().fit(history).check(test).alarm)
        anomalies.append(labels[runs == run][SKAB_HISTORY_ROWS:] > 0)
    alarm, is_anomaly = np.concatenate(alarms), np.concatenate(anomalies)
    columns = {
        "F1": round(f1_score(is_anomaly, alarm), 3),
        "false alarms, %": round(100 * alarm[~is_anomaly].mean(), 1),
        "missed alarms, %": round(100 - 100 * alarm[is_anomaly].mean(), 1),
    }
    record("Fault detection: SKAB", method="SensorMonitor", **columns)


def test_batadal(data, record):
    """Fit on BATADAL's year without attacks, and score the live `alarm` on its test set, which has seven attacks.

    The score is the mean of the balanced accuracy and of one minus the mean detection delay, as a fraction of each
    attack's length. The competition's best is 0.97. The monitor's defaults were chosen with this set in view.
    """
    values, splits, labels = (load_array(data, "batadal", key) for key in ("X", "split", "labels"))
    alarm = SensorMonitor().fit(values[splits == "train"]).check(values[splits == "test"]).alarm
    is_attack = labels[splits == "test"] > 0
    attacks = np.flatnonzero(np.diff(is_attack, prepend=False, append=False)).reshape(-1, 2)
    delay = np.mean([(np.cumsum(alarm[start:stop]) == 0).mean() for start, stop in attacks])
    columns = {
        "score": round((balanced_accuracy_score(is_attack, alarm) + 1 - delay) / 2, 3),
        "detected, %": round(100 * alarm[is_attack].mean(), 1),
        "false alarms, %": round(100 * alarm[~is_attack].mean(), 1),
        "delay": round(delay, 3),
    }
    record("Fault detection: BATADAL", method="SensorMonitor", **columns)


def test_real_faults(data, record):
    """The default monitor, fitted on the whole file with its faults and then run over it, live and with hindsight.

    The first two faults are from BrightWind's labels (the icing's rows are those in which the anemometer stood still),
    and the rest are model-labelled. A fault's percentage is of its cells that were flagged; the other percentages are
    of readings that were changed. The petrobras shutdown is a process event, so none of its readings should change.
    """
    known_faults = {
        "met_mast": [
            ("Dir58mS", "2016-12-26 07:00", None),
            ("Spd60mS", "2016-11-20 17:50", "2016-11-21 06:10"),
            ("P2m", "2016-09-27 10:50", "2016-09-27 10:50"),
        ],
        "petrobras": [("tag75", "2018-01-02 09:15", None)],
    }
    for name, faults in known_faults.items():
        frame = load_record(data, name)
        monitor = SensorMonitor().fit(frame)
        for mode in ("live", "hindsight"):
            findings, rows = monitor.check(frame, hindsight=mode == "hindsight"), []
            is_healthy = frame.notna() & (load_array(data, name, "labels") == 0 if name == "met_mast" else True)
            for sensor, start, end in faults:
                first, last = frame.loc[start:end].index[[0, -1]]
                events = [e for e in findings.events if sensor in e.sensors and e.end >= first and e.start <= last]
                event = f"{events[0].kind} from {events[0].start:%Y-%m-%d %H:%M}" if events else "none"
                rows.append((f"{sensor} from {start}", event, findings.faulty.loc[start:end, sensor].to_numpy()))
                is_healthy.loc[start:end, sensor] = False
            if name == "petrobras":
                is_changed = findings.changed[SHUTDOWN].to_numpy()[is_healthy[SHUTDOWN].to_numpy()]
                rows.append(("readings changed in the shutdown", "", is_changed))
                is_healthy[SHUTDOWN] = False
            rows.append(("other readings changed", "", findings.changed.to_numpy()[is_healthy.to_numpy()]))
            for case, event, mask in rows:
                columns = {"cells": mask.sum(), "cells, %": round(100 * mask.mean(), 3)}
                record("Real faults", data=name, check=mode, case=case, event=event, **columns)


def test_unchanged_records(data, full, record):
    """The default monitor, fitted on each whole record and run over it with hindsight, as `itnet clean` does.

    No fault is injected. "Frozen" counts the repaired readings in constant runs, which are mostly real faults. Most of
    the other repairs are probably wrong, except in batadal, which includes its attacks on sensors.
    """
    for name in [*RECORDS, "petrobras", "skab", "water_treatment"] if full else RECORDS[:1]:
        frame = load_record(data, name)
        values, times = frame.to_numpy(), frame.index if frame.index.is_monotonic_increasing else None
        findings = SensorMonitor().fit(values, times=times).check(values, times, hindsight=True)
        is_repaired, is_frozen = findings.changed & ~findings.missing, np.zeros(values.shape, bool)
        for event in findings.events:
            is_frozen[event.start_row : event.end_row + 1, list(event.sensors)] |= event.kind == "frozen"
        counts = {
            "readings": np.count_nonzero(values == values),
            "flagged": findings.faulty.sum(),
            "repaired, frozen": (is_repaired & is_frozen).sum(),
            "repaired, other": (is_repaired & ~is_frozen).sum(),
        }
        record("Repairs in unchanged records", data=name, **counts)


def test_repair_stability(data, full, record, monkeypatch):
    """The Jaccard index of the readings repaired with hindsight, between the default fit and a second fit.

    The rows and faults are those of the forward protocol's first seed. The second fit has another `random_state` or
    permuted columns (each the lower of two trials), or runs on the baseline instruction set (blank without that build).
    """
    seeds = (1, 2) if full else (1,)
    has_baseline = "baseline" in itcore.INSTRUCTION_SETS and itcore.INSTRUCTION_SET != "baseline"
    monkeypatch.setenv("ITCORE_ISA", "baseline")  # read at import, so it affects only the subprocess
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        for name in get_records(full):
            find_cells = partial(find_repaired_cells, data, name)
            reference = find_cells().ravel()
            variants = {
                "seeds": [find_cells(random_state=seed) for seed in seeds],
                "column orders": [find_cells(order_seed=seed) for seed in seeds],
                "instruction sets": [executor.submit(find_cells).result()] if has_baseline else [],
            }
            columns = {
                title: min((round(jaccard_score(reference, mask.ravel()), 3) for mask in masks), default=None)
                for title, masks in variants.items()
            }
            record("Stability of repairs", data=name, repaired_cells=reference.sum(), **columns)


def test_detection_limits(data, full, record):
    """The percentage of biased readings flagged live, for a bias of 0.5, 1 and 2 times `detection_limits_`.

    Each measurement in turn is biased for 100 rows in every 500 of the forward protocol's test rows, with alternating
    sign. The columns are the mean over the sensors, then the lowest sensor at the limit, and the median limit in
    standard deviations of the history.
    """
    for name in get_records(full):
        split, monitor = load_split(data, name), fit_default_monitor(data, name)
        period_indices, offsets = np.divmod(np.arange(len(split.test)), BIAS_PERIOD)
        signs = (offsets >= BIAS_PERIOD - BIAS_ROWS) * (-1) ** period_indices
        sensors = [index for index, role in enumerate(monitor.roles_) if role == "measurement"]
        percentages = {0.5: [], 1: [], 2: []}
        for factor, by_sensor in percentages.items():
            for sensor in sensors:
                biased = split.test.copy()
                biased.iloc[:, sensor] += factor * monitor.detection_limits_[sensor] * signs
                is_flagged = monitor.check(biased).faulty.to_numpy()[:, sensor]
                by_sensor.append(100 * is_flagged[(signs != 0) & split.is_scored[:, sensor]].mean())
        columns = {f"at {factor:g} x, %": np.mean(by_sensor) for factor, by_sensor in percentages.items()}
        columns["lowest at 1 x, %"] = min(percentages[1])
        columns["median limit, std"] = (monitor.detection_limits_ / split.history.std()).iloc[sensors].median()
        record("Detection limits", data=name, **{title: round(value, 2) for title, value in columns.items()})


def test_speed(full, measure_seconds, record):
    """Healthy rows of the 44-sensor air heater, after a fit on 10,000. `check` uses one thread.

    The live check has 1,000,000 rows, and the check with hindsight 100,000. In the second case the rows are smoothed
    in time and given new noise, so that the monitor also uses its lags.
    """
    independent = air_heater(1_010_000 if full else 60_000)
    smooth = lfilter([0.1], [1, -0.9], independent - independent[0], axis=0)
    smooth += 0.02 * smooth.std(axis=0) * np.random.default_rng(0).standard_normal(smooth.shape)
    for name, values in {"independent rows": independent, "autocorrelated rows": smooth}.items():
        history, rows, monitor = values[:10_000], values[10_000:], SensorMonitor()
        fit_seconds = measure_seconds(partial(monitor.fit, history))
        monitor.check(rows)  # a virtual machine's first use of so much memory can cost more than the work
        live_seconds = measure_seconds(partial(monitor.check, rows), budget=3 if full else 0.3)
        hindsight_rows, stream, pushed_rows = rows[: len(rows) // 10], monitor.stream(), list(rows[:2000])
        hindsight_seconds = measure_seconds(partial(monitor.check, hindsight_rows, hindsight=True))
        push_seconds = measure_seconds(lambda s=stream, X=pushed_rows: [s.push(row).alarm for row in X])
        columns = {
            "fit, s": fit_seconds,
            "live check, million rows/s": len(rows) / live_seconds / 1e6,
            "hindsight, million rows/s": len(hindsight_rows) / hindsight_seconds / 1e6,
            "push, µs": 1e6 * push_seconds / len(pushed_rows),
        }
        record("Monitor speed", data=name, **{title: round(value, 3) for title, value in columns.items()})


def test_wide_fit(full, measure_seconds, record):
    """One default fit on a simulated plant with six latent variables."""
    row_count, sensor_count = (5000, 1000) if full else (1000, 100)
    seconds = measure_seconds(partial(SensorMonitor().fit, generate_plant_data(row_count, sensor_count, 6)))
    record("Monitor fit with many sensors", rows=row_count, sensors=sensor_count, **{"fit, s": round(seconds, 1)})
