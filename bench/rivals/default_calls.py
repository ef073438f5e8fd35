"""A worker process that times default calls of whichever itnet is on its PYTHONPATH, through the public API only.

It reads pickled (function name, arguments) from stdin, and writes pickled (seconds, CPU seconds, estimates) to stdout.
Each function returns the call to time, and a function from that call's result to the estimates that are scored.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import pandas as pd

from itnet import ITNet, ITNetImputer, SensorMonitor, Surrogate

MIN_SECONDS = 0.3  # a shorter call is repeated, and the best time counts


def fit_network(train, test, sizes):
    return lambda: ITNet(*sizes).fit(train), lambda model: model.reconstruct(test)


def fit_imputer(train, test):
    return lambda: ITNetImputer().fit(train), lambda model: model.transform(test)


def transform_imputer(train, test):
    model = ITNetImputer().fit(train)
    return lambda: model.transform(test), lambda imputed: imputed


def fit_monitor(train, test):
    return lambda: SensorMonitor().fit(train), lambda model: model.check(test).rectified


def check_monitor(train, test):
    model = SensorMonitor().fit(train)
    return lambda: model.check(test), lambda result: result.rectified


def fit_surrogate(X, Y, X_test):
    return lambda: Surrogate().fit(X, Y), lambda model: model.predict(X_test)


def predict_surrogate(X, Y, X_test):
    model = Surrogate().fit(X, Y)
    return lambda: model.predict(X_test), lambda predictions: predictions


def clean_file(path):
    output = Path(tempfile.mkdtemp(dir=path.parent), "clean.csv")
    command = [
        sys.executable,
        "-P",
        "-m",
        "itnet",
        "clean",
        path,
        "-o",
        output,
        "--report",
        output.with_suffix(".html"),
    ]
    return (
        lambda: subprocess.run(command, stdout=subprocess.DEVNULL, check=True),
        lambda _: pd.read_csv(output, index_col=0).to_numpy(float),
    )


def read_clocks():
    times = os.times()
    return time.perf_counter(), time.process_time() + times.children_user + times.children_system


def serve_requests():
    while sys.stdin.buffer.peek(1):
        name, arguments = pickle.load(sys.stdin.buffer)
        call, compute_estimates = globals()[name](*arguments)
        timings = []
        while sum(seconds for seconds, _ in timings) < MIN_SECONDS:
            start = read_clocks()
            result = call()
            timings.append([after - before for before, after in zip(start, read_clocks())])
        pickle.dump((*map(min, zip(*timings)), compute_estimates(result)), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    serve_requests()
