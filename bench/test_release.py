"""Every default call against the previous release, which runs in a process of its own."""

import contextlib
import os
import pickle
import subprocess
import sys
from statistics import geometric_mean

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from bench.__main__ import ROOT, build_commit
from bench.fill_protocol import load_dataset, make_task
from bench.shapes import compute_rms, generate_plant_data
from itnet.datasets import sonar_reverberation

RELEASE_COMMIT = "7ba976a"
TITLE = "Default calls against the release"
RECORDS = ("air_quality", "gas_turbine", "petrobras", "met_mast", "tennessee_eastman")
METHOD = """Both versions get the same data in the same run, on all cores, after a warm-up. Errors are RMS errors in
standard deviations on held-out rows: of `reconstruct` for `ITNet`, of 15% masked cells for `ITNetImputer`, and of
`predict` for `Surrogate`. For the monitor and `itnet clean` they are over all cells of the output, for an input with
2% gaps and with biases. Target: 3 times faster on the geometric mean and 1.5 times on each call, at 1.03 times the
error or less."""


def start_worker(source_directory):
    command = [sys.executable, "-P", ROOT / "bench/rivals/default_calls.py"]
    environment = os.environ | {"PYTHONPATH": str(source_directory)}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)


def call_worker(worker, function, arguments):
    pickle.dump((function, arguments), worker.stdin)
    worker.stdin.flush()
    return pickle.load(worker.stdout)


@pytest.fixture(scope="module")
def workers(request):
    """The release's worker and this version's, with their lazy imports loaded."""
    release = request.config.getoption("release") or ROOT / "build/release"
    if not release.exists():
        build_commit(RELEASE_COMMIT, release)
    rows = generate_plant_data(100, 260, gaps=0.1)
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(start_worker(directory)) for directory in (release, ROOT)]
        for worker in started:
            call_worker(worker, "fit_network", (rows, rows, (2, 4)))
        yield started


@pytest.fixture(scope="module")
def ratios():
    return {}


@pytest.fixture
def compare(workers, ratios, record):
    def compare_versions(call, case, function, arguments, truth):
        old, new = (call_worker(worker, function, arguments) for worker in workers)
        std = pd.DataFrame(truth).std().to_numpy()
        scale = np.where((std > 0) & ~np.isnan(old[2] + new[2]), std, np.nan)  # cells that both versions estimate
        errors = [compute_rms((run[2] - truth) / scale) for run in (old, new)]
        row = {"speed-up": old[0] / new[0], "in CPU time": old[1] / new[1], "error ratio": errors[1] / errors[0]}
        ratios.setdefault(call, []).append(row)
        measured = {"release, s": old[0], "now, s": new[0], "release error": errors[0], "error": errors[1]}
        record(TITLE, METHOD, call=call, data=case, **measured, **row)

    return compare_versions


@pytest.fixture(params=["simulated", *RECORDS])
def task(request, full):
    """A name and a `Task`. The quick size has one real record."""
    if request.param == "simulated":
        rows, columns = generate_plant_data(8000), [""] * 44
    elif full or request.param == RECORDS[0]:
        rows, columns = load_dataset(request.getfixturevalue("data"), request.param)
    else:
        pytest.skip("needs --full")
    task = make_task(rows, columns, "random cells", 6000 if full else 3000, 2000)
    return describe_data(request.param, task.train), task


def describe_data(name, rows):
    return f"{name}, {len(rows):,} x {rows.shape[1]}"


def generate_series(n_rows, n_sensors):
    """A smooth manifold with 2% noise, driven by six autocorrelated variables."""
    rng = np.random.default_rng(0)
    state = lfilter([0.2], [1, -0.95], rng.standard_normal((n_rows, 6)), axis=0)
    values = np.tanh(state @ rng.standard_normal((6, 24))) @ rng.standard_normal((24, n_sensors)) / np.sqrt(6)
    return values + 0.02 * rng.standard_normal(values.shape)


def add_faults(rows):
    """Return a copy with 2% gaps, and a bias of two standard deviations for 40 rows in every 400."""
    rng, faulty, std = np.random.default_rng(0), rows.copy(), np.nanstd(rows, axis=0)
    for start in range(200, len(rows), 400):
        sensor = rng.integers(rows.shape[1])
        faulty[start : start + 40, sensor] += 2 * std[sensor]
    faulty[rng.random(rows.shape) < 0.02] = np.nan
    return faulty


def test_network(task, compare):
    case, task = task
    compare("ITNet(3, 11).fit", case, "fit_network", (task.train, task.truth, (3, 11)), task.truth)
    compare("ITNet().fit", case, "fit_network", (task.train, task.truth, ()), task.truth)


def test_network_on_many_rows(full, compare):
    test, train = np.split(generate_plant_data(2000 + (1_000_000 if full else 200_000)), [2000])
    compare(
        "ITNet(3, 11).fit, many rows", describe_data("simulated", train), "fit_network", (train, test, (3, 11)), test
    )


@pytest.mark.parametrize("gaps", [0, 0.02])
def test_network_on_many_sensors(gaps, full, compare):
    test, train = np.split(generate_plant_data(1000 + (10_000 if full else 3000), 300, 6), [1000])
    train[np.random.default_rng(1).random(train.shape) < gaps] = np.nan
    case = describe_data(f"simulated with {gaps:.0%} gaps", train)
    compare("ITNet(6, 32).fit, many sensors", case, "fit_network", (train, test, (6, 32)), test)


def test_imputer(task, compare):
    case, task = task
    truth = np.where(task.is_masked, task.truth, np.nan)
    compare("ITNetImputer.fit", case, "fit_imputer", (task.train, task.masked), truth)
    compare("ITNetImputer.transform", case, "transform_imputer", (task.train, task.masked), truth)


def compare_monitors(compare, name, rows):
    train, test = np.array_split(rows, 2)
    for call, function in {"SensorMonitor.fit": "fit_monitor", "SensorMonitor.check": "check_monitor"}.items():
        compare(call, describe_data(name, train), function, (train, add_faults(test)), test)


def test_monitor_simulated(full, compare):
    compare_monitors(compare, "simulated", generate_series(*((10_000, 300) if full else (2000, 60))))


def test_monitor_real(data, full, compare):
    for name in ["air_quality", "tennessee_eastman", "petrobras"] if full else ["air_quality"]:
        compare_monitors(compare, name, load_dataset(data, name)[0])


def compare_surrogates(compare, name, X, Y, X_test, Y_test):
    case = f"{name}, {len(X)} runs"
    compare("Surrogate.fit", case, "fit_surrogate", (X, Y, X_test), Y_test)
    bulk = np.arange(20_000) % len(X_test)
    compare("Surrogate.predict", case, "predict_surrogate", (X, Y, X_test[bulk]), Y_test[bulk])


def test_surrogate_simulated(full, compare):
    test = sonar_reverberation(2000, random_state=1)
    compare_surrogates(compare, "sonar", *sonar_reverberation(400 if full else 150), *test)


def test_surrogate_real(data, full, compare):
    if not full:
        pytest.skip("needs --full")
    with np.load(data / "simulators/heavy_ion.npz") as file:
        X, Y, is_test = file["X"], file["Y"], file["labels"] == 1
    compare_surrogates(compare, "heavy_ion", X[~is_test], Y[~is_test], X[is_test], Y[is_test])


def compare_cleaning(compare, name, rows, path):
    times = pd.date_range("2024-01-01", periods=len(rows), freq="h", name="time")
    pd.DataFrame(add_faults(rows), times).add_prefix("tag").to_csv(path, float_format="%.6g")
    compare("itnet clean", describe_data(name, rows), "clean_file", (path,), rows)


def test_clean_simulated(full, compare, tmp_path):
    compare_cleaning(
        compare, "simulated", generate_series(*((100_000, 50) if full else (2000, 15))), tmp_path / "plant.csv"
    )


def test_clean_real(data, full, compare, tmp_path):
    for name in ["air_quality", "gas_turbine", "petrobras"] if full else ["air_quality"]:
        compare_cleaning(compare, name, load_dataset(data, name)[0], tmp_path / f"{name}.csv")


def test_geometric_means(ratios, record):
    """The geometric mean of each call's rows in the table above, and then of the calls."""

    def average_rows(rows):
        return {column: geometric_mean(row[column] for row in rows) for column in rows[0]}

    means = {call: average_rows(rows) for call, rows in ratios.items()} or pytest.skip("needs the other tests")
    for call, row in (means | {"all calls": average_rows(list(means.values()))}).items():
        record(f"{TITLE}: means", call=call, **row)
