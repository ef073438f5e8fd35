"""Every method through every interface."""

import json
import os
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pandas as pd
import pytest

import itcore
import itnet
from bench.shapes import generate_time_series
from bench.sweep import ESTIMATORS, SENSOR_COUNTS, measure_peak_bytes


def compute_max_growth(cases: pd.DataFrame, column: str) -> float:
    """The most that a column grows over the last tenfold step in rows; NaN if there is no such step."""
    series = cases[cases["interface"] == "float64"].groupby(["sensors", "gaps"])
    steps = (part.set_index("rows")[column] for _, part in series)
    return pd.Series([by_rows.iloc[-1] / by_rows.get(by_rows.index[-1] // 10, np.nan) for by_rows in steps]).max()


@pytest.mark.parametrize("instruction_set", itcore.INSTRUCTION_SETS[:0:-1] or itcore.INSTRUCTION_SETS)
def test_sweep(instruction_set, full, record):
    """Each method runs on float64, float32 and Fortran arrays, pandas and Polars frames, and the runtime; with 5, 44
    and (arrays only) 300 sensors; with no gaps and with 10%. Each interface gets one row and a tenth of the large
    input, and float64 also gets 1,000 rows and all of it. Large is at most a million rows, 11 million cells and 1.1
    billion multiply-adds (a fortieth on narrower instruction sets). A call's limit is 10 microseconds plus the longer
    of two times: to copy its input and output, and to do its main multiply-adds at the training pass's best rate.
    "10x rows" is the most that the time, or the peak of NumPy's memory, grows over the last tenfold step. The worst
    cases are listed one to a method."""
    cells = (11_000_000 if full else 110_000) // (1 if instruction_set == itcore.INSTRUCTION_SETS[-1] else 40)
    command = [sys.executable, "-m", "bench.sweep", str(cells)]
    rows = pd.DataFrame(json.loads(subprocess.check_output(command, env=os.environ | {"ITCORE_ISA": instruction_set})))
    for method, cases in rows.groupby("method", sort=False):
        ratios = cases["over limit"]
        by_size = {"1 row": cases["rows"] == 1, "more": cases["rows"] > 1}
        figures = {name: ratios[chosen].median() for name, chosen in by_size.items()} | {"worst": ratios.max()}
        if cells > 2e6:
            figures |= {
                "10x rows, time": compute_max_growth(cases, "ms"),
                "10x rows, memory": compute_max_growth(cases, "bytes"),
            }
        record(f"Median time over the limit, {instruction_set}", method=method, **pd.Series(figures).dropna())
    worst = rows.drop(columns="bytes").sort_values("over limit", ascending=False).drop_duplicates("method")
    for row in worst.head(10).to_dict("records"):
        record(f"The ten worst, {instruction_set}", **row)


def test_growth_of_a_copy(measure_seconds, record):
    """What "10x rows" is for `ndarray.copy`. The allocator reuses small blocks, but gets fresh pages for large ones."""
    for sensors in (5, 44):
        small, large = (1e3 * measure_seconds(np.ones((rows, sensors)).copy) for rows in (100_000, 1_000_000))
        times = {"100,000 rows, ms": small, "1,000,000 rows, ms": large, "10x rows, time": large / small}
        record("A plain copy", sensors=sensors, **times)


@pytest.mark.parametrize("sensors", SENSOR_COUNTS[1:])
@pytest.mark.parametrize("kind", ESTIMATORS)
def test_fit(kind, sensors, full, measure_seconds, record, tmp_path):
    """Seconds for `fit` with 5% gaps, and the peak of NumPy's memory, on 1,000 rows and on a large table and its tenth.
    Large is 500,000 rows, or 20,000 with 300 sensors. Nets are 3-11, and the surrogate predicts the sensors from three
    others for two rounds, with `keep_runs=True`. Memory is traced in the timed run. `save`, `load` and a `partial_fit`
    of 1,000 more rows are of the last model."""
    large = (20_000 if sensors == 300 else 500_000) // (1 if full else 10)
    table, seconds, peaks = generate_time_series(large + 1000, sensors), [], []
    data = [table[:, :3].copy()] * (kind == "Surrogate") + [table]
    table[np.random.default_rng(0).random(table.shape, np.float32) < 0.05] = np.nan
    for rows in (1000, large // 10, large):
        model, start_time = ESTIMATORS[kind](), time.perf_counter()
        fit = partial(model.fit, *(array[:rows] for array in data))
        peaks.append(measure_peak_bytes(fit) if seconds else fit())
        seconds.append(time.perf_counter() - start_time)
    path = tmp_path / "model.itnet"
    figures = dict(zip(["1,000 rows", "a tenth", "large"], seconds))
    figures |= {"10x rows, time": seconds[2] / seconds[1], "10x rows, memory": peaks[2] / peaks[1]}
    figures |= {"save, ms": 1e3 * measure_seconds(lambda: model.save(path), 0.05)}
    figures |= {"load, ms": 1e3 * measure_seconds(lambda: itnet.load(path), 0.05)}
    if hasattr(model, "partial_fit"):
        figures["partial_fit"] = measure_seconds(partial(model.partial_fit, *(array[large:] for array in data)), 0)
    record("Every fit", estimator=kind, sensors=sensors, **figures)
