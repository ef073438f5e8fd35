"""Filling gaps in time series: accuracy, error bars and speed of TimeSeriesImputer."""

import dataclasses
import time
import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import pytest

from bench import time_series_protocols as protocols
from bench.rivals import time_series as rivals
from itnet import ITNetImputer, TimeSeriesImputer

pytestmark = pytest.mark.filterwarnings("ignore:.*have no usable values")


def hide_points(values, seed=0):
    return np.where(np.random.default_rng(seed).random(values.shape, np.float32) < 0.1, np.nan, values)


def remove_row_model(imputer):
    """Return the imputer's model with a zero weight on both estimates that use the row model."""
    gate = imputer.model_.smoothing_gate
    biases = gate.biases.copy()
    biases[:, len(gate.hidden_weights) + np.array([1, 2])] = -100
    return dataclasses.replace(imputer.model_, smoothing_gate=dataclasses.replace(gate, biases=biases))


def test_gaps(data, full, record):
    """A tenth of the readings of each record's first 12,000 rows are hidden: single cells (point), runs of 12 to 48
    rows (outage) or 200 to 400 rows (long outage) in one sensor, or 2 to 12 whole rows (blackout). Each method fits
    the record that it fills, with default settings. Errors are mean absolute, in standard deviations, and the ratio is
    to the better of linear interpolation and ITNetImputer. "Without the row model" gives no weight to the network and
    its mixtures. The means leave out petrobras."""
    for pattern in protocols.GAP_PATTERNS:
        summaries = []
        for name in (*protocols.RECORDS, "petrobras") if full else protocols.RECORDS[:1]:
            frame, is_hidden = protocols.draw_gaps(protocols.load_record(data, name)[:12_000], pattern, seed=0)
            masked, imputer = frame.mask(is_hidden), TimeSeriesImputer()
            filled, std = imputer.fit(masked).impute(masked, return_std=True)
            results = {
                "interpolation": rivals.interpolate_linearly(masked.to_numpy()),
                "ITNetImputer": ITNetImputer().fit_transform(masked),
                "without the row model": remove_row_model(imputer).impute(masked),
                "TimeSeriesImputer": filled,
            }
            errors = {key: protocols.compute_gap_error(result, frame, is_hidden) for key, result in results.items()}
            summary = {
                "ratio": errors["TimeSeriesImputer"] / min(errors["interpolation"], errors["ITNetImputer"]),
                "% inside the 95% interval": 100 * ((filled - frame).abs() <= 1.96 * std).to_numpy()[is_hidden].mean(),
            }
            record("Time series: gaps in plant records", pattern=pattern, set=name, **errors, **summary)
            summaries += [summary] * (name in protocols.RECORDS)
        means = {key: np.mean([summary[key] for summary in summaries]) for key in summaries[0]}
        record("Time series: gaps in plant records", pattern=pattern, set="mean", **means)


@pytest.mark.parametrize("name", protocols.WINDOW_TASKS)
def test_windows(name, data, full, record):
    """TSI-Bench (Du et al. 2024). The training part is masked with the pattern under test, and each test window is
    filled without the rows around it. Errors are mean absolute, in standardized units, over three masks at full size.
    The published errors are those of HELIX (Zhang et al. 2026), on the benchmark's own masks."""
    train, test = protocols.load_windows(data, name)
    ratios = []
    for pattern, published in zip(protocols.WINDOW_PATTERNS, protocols.WINDOW_TASKS[name].published_errors):
        errors = []
        for seed in range(3 if full else 1):
            masked = np.where(protocols.draw_window_mask(name, pattern, train.shape, 100 + seed), np.nan, train)
            imputer = TimeSeriesImputer().fit(masked.reshape(-1, train.shape[2]))
            is_hidden = protocols.draw_window_mask(name, pattern, test.shape, seed)
            errors.append(np.abs(imputer.impute(np.where(is_hidden, np.nan, test)) - test)[is_hidden].mean())
        ratios.append(np.mean(errors) / published)
        columns = {"published": published, "TimeSeriesImputer": np.mean(errors), "ratio": ratios[-1]}
        record("Time series: TSI-Bench", set=name, pattern=pattern, **columns)
    record("Time series: TSI-Bench", set=name, pattern="mean", ratio=np.mean(ratios))


def test_heater(full, record):
    """The simulated air heater, with operating variables that move over about 40 rows and noise of 0.5% of each range.
    Errors are mean absolute, in standard deviations, from the hidden readings and from the true temperatures. The
    rival is our vector autoregression alone; "noise" is the error of the true temperatures."""
    readings, truth = protocols.simulate_heater(12_000 if full else 4000)
    frame = pd.DataFrame(readings)
    for pattern in ("outage", "long_outage") if full else ("outage",):
        is_hidden = protocols.draw_gaps(frame, pattern, seed=0)[1]
        masked = np.where(is_hidden, np.nan, readings)
        results = {
            "noise": truth,
            "autoregression": rivals.fill_by_autoregression(masked),
            "TimeSeriesImputer": TimeSeriesImputer().fit_transform(masked),
        }
        for label, target in {"readings": frame, "true values": pd.DataFrame(truth)}.items():
            errors = {key: protocols.compute_gap_error(result, target, is_hidden) for key, result in results.items()}
            ratio = errors["TimeSeriesImputer"] / errors["autoregression"]
            record("Time series: a nonlinear plant", pattern=pattern, against=label, **errors, ratio=ratio)


def test_speed_against_kalman(data, full, measure_seconds, record):
    """Seconds for all of ETTh1 with 10% of the cells hidden. Ours fits and fills. statsmodels' Kalman smoother is
    given our fitted autoregression, and only smooths. It keeps several state covariances a row, which would take over
    10 GB, so it runs on consecutive pieces of 1,000 rows; at the quick size on two pieces, with the time scaled up."""
    masked = hide_points(protocols.load_record(data, "ETTh1").to_numpy())
    imputer = TimeSeriesImputer()
    seconds = measure_seconds(partial(imputer.fit_transform, masked), 3)
    models = imputer.model_.base_models
    rows = models.scaling.transform(masked)[: None if full else 2000]
    start_time = time.perf_counter()
    for piece in np.array_split(rows, len(rows) // 1000):
        rivals.smooth_with_statsmodels(models.groups[0].models[-1], piece)
    rival_seconds = (time.perf_counter() - start_time) * len(masked) / len(rows)
    columns = {"statsmodels": rival_seconds, "TimeSeriesImputer": seconds, "ratio": seconds / rival_seconds}
    record("Time series: seconds against a Kalman smoother", **columns)


def test_speed_of_filling(full, measure_seconds, record):
    """Microseconds a row to fill the air heater's 44 sensors with 10% of the cells hidden."""
    masked = hide_points(protocols.simulate_heater(100_000 if full else 30_000)[0])
    imputer, row_imputer = TimeSeriesImputer().fit(masked[:12_000]), ITNetImputer().fit(masked[:12_000])
    stream = imputer.stream()
    cases = {
        "ITNetImputer": (row_imputer.transform, masked),
        "TimeSeriesImputer": (imputer.transform, masked),
        "causal": (partial(imputer.impute, causal=True), masked),
        "stream": (lambda rows: list(map(stream.push, rows)), masked[:200]),
    }
    costs = {key: 1e6 * measure_seconds(partial(fill, rows), 1) / len(rows) for key, (fill, rows) in cases.items()}
    record("Time series: microseconds a row", **costs, ratio=costs["TimeSeriesImputer"] / costs["ITNetImputer"])


def test_scale(full, record, tmp_path):
    """A simulated plant in a float32 memory map, with 10% of the cells hidden, filled into another memory map. Memory
    is the peak that Python and NumPy allocate while filling. The error is mean absolute; the noise alone gives 0.04."""
    shapes = [(100_000, 10), (1_000_000, 10), (10_000_000, 10), (10_000, 100), (10_000, 1000)]
    for n_rows, n_sensors in shapes if full else [*shapes[:2], (3000, 200)]:
        truth = protocols.simulate_plant(min(n_rows, 1_000_000), n_sensors)
        X, out = (np.lib.format.open_memmap(tmp_path / name, "w+", "f4", (n_rows, n_sensors)) for name in "ab")
        for start in range(0, n_rows, len(truth)):
            X[start : start + len(truth)] = hide_points(truth, start)
        start_time = time.perf_counter()
        imputer = TimeSeriesImputer().fit(X)
        fit_seconds = time.perf_counter() - start_time
        tracemalloc.start()
        imputer.impute(X, out=out)
        fill_seconds, peak = time.perf_counter() - start_time - fit_seconds, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        error = np.abs(out[: len(truth)] - truth)[np.isnan(X[: len(truth)])].mean()
        columns = {"fit seconds": fit_seconds, "fill seconds": fill_seconds, "fill MB": peak / 1e6, "error": error}
        record("Time series: scale", rows=n_rows, sensors=n_sensors, **columns)
