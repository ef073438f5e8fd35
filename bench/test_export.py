"""Export to C and ONNX: the time to export, and the exported C against the library."""

import functools
import os
import shlex
import subprocess
import sys

import numpy as np
import pytest

import itnet
from bench.simulators import SIMULATORS

MODELS = [
    "Surrogate, borehole, 100 runs",
    "Surrogate, spill, 100 runs",
    "Surrogate, front, 300 runs",
    "Surrogate, Ishigami, 1500 runs",
    "ITNet, 44 sensors",
    "MaskedPCA, 44 sensors",
]
N_ROWS = 500
DRIVER = """
#include "model.h"

void process_rows(const double *inputs, double *outputs, int n_rows, int n_outputs)
{
    for (int row = 0; row < n_rows; row++)
        model_%s(inputs + row * MODEL_N_INPUTS, outputs + row * n_outputs);
}
"""


@functools.cache
def fit_estimator(name):
    """Return the estimator, the method to time, and test rows by the percentage of their values that is missing."""
    kind, source, *size = name.split(", ")
    if kind == "Surrogate":
        simulator = SIMULATORS[source]
        surrogate = itnet.Surrogate().fit(*simulator.sample_design(int(size[0].split()[0]), seed=1))
        return surrogate, "predict", {0: simulator.sample_design(N_ROWS)[0]}
    X = itnet.datasets.air_heater(N_ROWS, random_state=1)
    incomplete = np.where(np.random.default_rng(0).random(X.shape) < 0.2, np.nan, X)
    return getattr(itnet, kind)().fit(itnet.datasets.air_heater(2000)), "reconstruct", {0: X, 20: incomplete}


@pytest.mark.parametrize("name", MODELS)
def test_one_row(name, tmp_path, measure_seconds, record):
    """Microseconds per row of `predict` or `reconstruct`, over 500 float64 rows passed one at a time. The C is compiled
    with -O2 and no other option. The library is the frozen model, called from Python. The difference is the largest
    over all rows, in standard deviations of each output. Targets: a ratio of at most 3, and a difference of 1e-4.
    """
    estimator, method, test_rows = fit_estimator(name)
    estimator.export_c(tmp_path / "model.c")
    (tmp_path / "driver.c").write_text(DRIVER % method)
    command = [*shlex.split(os.environ.get("CC", "cc")), "-O2", "-shared", "-fPIC", "model.c", "driver.c", "-lm"]
    subprocess.check_call([*command, "-o", "model.so"], cwd=tmp_path)
    process_rows, function = (
        np.ctypeslib.load_library("model", tmp_path).process_rows,
        getattr(estimator.model_, method),
    )
    for percent_missing, X in test_rows.items():
        expected = function(X)
        actual, rows = np.empty_like(expected), list(X[:, None])
        c_seconds = measure_seconds(functools.partial(process_rows, X.ctypes, actual.ctypes, *actual.shape))
        library_seconds = measure_seconds(lambda rows=rows: list(map(function, rows)))
        is_varying = expected.std(axis=0) > 1e-12
        columns = {
            "missing (%)": percent_missing,
            "C (µs)": 1e6 * c_seconds / N_ROWS,
            "library (µs)": 1e6 * library_seconds / N_ROWS,
            "ratio": c_seconds / library_seconds,
            "difference": (np.abs(actual - expected)[:, is_varying] / expected.std(axis=0)[is_varying]).max(),
        }
        record("Exported C against the library", model=name, **columns)


@pytest.mark.parametrize("name", MODELS[1::3])
@pytest.mark.parametrize("suffix", ["c", "onnx"])
def test_export_time(name, suffix, tmp_path, measure_seconds, record):
    """Milliseconds to export, the best of several runs. The command's time includes starting Python."""
    estimator, path = fit_estimator(name)[0], tmp_path / f"model.{suffix}"
    estimator.save(tmp_path / "model.itnet")
    model = itnet.runtime.load(tmp_path / "model.itnet")
    command = [sys.executable, "-m", "itnet", "export", tmp_path / "model.itnet", "-o", path, "--quiet"]
    columns = {
        "estimator (ms)": 1e3 * measure_seconds(lambda: getattr(estimator, f"export_{suffix}")(path)),
        "runtime (ms)": 1e3 * measure_seconds(lambda: getattr(model, f"export_{suffix}")(path)),
        "command (ms)": 1e3 * measure_seconds(lambda: subprocess.check_call(command)),
        "size (kB)": path.stat().st_size / 1e3,
    }
    record("Time to export", model=name, format=suffix, **columns)
