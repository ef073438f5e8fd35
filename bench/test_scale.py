"""Scoring inside a host application, threads, memory maps and clusters. The net is 3-11-44."""

import json
import pickle
import subprocess
import sys
import time
from functools import partial
from typing import Any

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.decomposition import PCA

import itnet
from bench.shapes import compute_rms, generate_plant_data
from itnet import ITNet, ITNetImputer, SensorMonitor, Surrogate
from itnet.datasets import air_heater, sonar_reverberation
from itnet.training.cluster import Cluster

TEST = air_heater(5000, random_state=1)


def compute_test_error(model):
    return compute_rms((model.reconstruct(TEST) - TEST) / TEST.std(axis=0))


def run_python(code, *arguments):
    return json.loads(subprocess.check_output([sys.executable, "-c", code, *map(str, arguments)]))


def test_import(tmp_path, record):
    """What `import itnet.runtime` adds to `import numpy`, with compiled bytecode, alone and with loading a net and
    transforming one row: the best of ten processes. The runtime imports a model's code when it loads the model."""
    ITNet(3, 11).fit(TEST[:500]).save(path := tmp_path / "net.itnet")
    code = "import numpy, sys, time; t = time.perf_counter(); import itnet.runtime; {}; print(time.perf_counter() - t)"
    statements = {
        "milliseconds": "pass",
        "with the first result": "itnet.runtime.load(sys.argv[1]).transform(numpy.zeros((1, 44)))",
    }
    subprocess.check_call([sys.executable, "-m", "compileall", "-q", "itnet", "itcore"])
    times = {name: min(run_python(code.format(text), path) for _ in range(10)) for name, text in statements.items()}
    record("Importing the runtime", **{name: 1e3 * seconds for name, seconds in times.items()})


def test_transform(full, measure_seconds, record):
    """Microseconds for the runtime's nonlinear `transform`, beside scikit-learn's linear `PCA.transform`."""
    X = generate_plant_data(1_000_000 if full else 100_000)
    model, pca = ITNet(3, 11).fit(X[:2000]).model_, PCA(3).fit(X[:2000])
    for rows in (X[:1], X[:1000], X):
        # Two seconds, so that the largest size also gets several runs.
        itnet_seconds = measure_seconds(lambda rows=rows: model.transform(rows), 2)
        pca_seconds = measure_seconds(lambda rows=rows: pca.transform(rows), 2)
        time.sleep(0.2)  # OpenBLAS's threads spin for a while
        record(
            "Transform",
            rows=len(rows),
            itnet=1e6 * itnet_seconds,
            PCA=1e6 * pca_seconds,
            **{"itnet / PCA": itnet_seconds / pca_seconds},
        )


def test_two_threads(full, measure_seconds, record):
    """Milliseconds on one thread and on two, for the whole call. The serial fraction follows from the gain by Amdahl's
    law, and so includes contention for memory; the gain on 16 cores is an estimate from it."""
    large = generate_plant_data(4_000_000 if full else 100_000).astype(np.float32)
    small, incomplete = large[:2000], generate_plant_data(50_000 if full else 5000, gaps=0.02)
    wide, (X, Y) = generate_plant_data(10_000, 300, 6, gaps=0.02), sonar_reverberation(400)
    net, imputer = ITNet(3, 11).fit(small), ITNetImputer().fit(small)
    monitor, surrogate = SensorMonitor(n_components=6, n_hidden=16).fit(wide[:4000]), Surrogate().fit(X, Y)
    calls: list[tuple[Any, str, tuple[np.ndarray, ...]]] = [
        *((ITNet(3, 11), "fit", (rows,)) for rows in (large[:100], small, large)),
        (ITNet(), "fit", (small,)),
        (ITNet(6, 32), "fit", (wide,)),
        *((ITNet(3, 11, solver="rprop", max_iter=200, tol=0), "fit", (rows,)) for rows in (small, large[:1_000_000])),
        *((net, "transform", (rows,)) for rows in (small, large)),
        (ITNetImputer(), "fit", (incomplete,)),
        (imputer, "transform", (incomplete,)),
        (clone(monitor), "fit", (wide[:4000],)),
        (monitor, "check", (wide,)),
        (Surrogate(), "fit", (X, Y)),
        (surrogate, "predict", (np.tile(X, (50, 1)),)),
    ]
    for model, method, arguments in calls:
        call, label = getattr(model, method), f"{model!r}.{method}"
        one, two = (model.set_params(n_threads=n) and 1e3 * measure_seconds(partial(call, *arguments)) for n in (1, 2))
        model.set_params(n_threads=None)
        serial = float(np.clip(2 * two / one - 1, 0, 1))
        amdahl = {"serial fraction": serial, "on 16 cores": 1 / (serial + (1 - serial) / 16)}
        shape = "{:,} x {}".format(*arguments[0].shape)
        record("Two threads", call=label, data=shape, one=one, two=two, gain=one / two, **amdahl)


def test_memory_map(full, tmp_path, record):
    """The default fit of float32 rows in a file, and of the same rows in memory, each in a process of its own. Memory
    is the peak of the process's anonymous pages, sampled every 10 ms; the error is on held-out rows, standardized."""
    rows = 20_000_000 if full else 1_000_000
    mapped = np.lib.format.open_memmap(tmp_path / "rows.npy", "w+", np.float32, (rows, 44))
    for seed, block in enumerate(mapped.reshape(-1, 1_000_000, 44)):
        block[:] = air_heater(len(block), random_state=seed + 2)
    mapped.flush()
    code = """
import json, re, sys, threading, time, numpy as np, itnet
peak = 0
def sample_memory():
    global peak
    while True:
        peak = max(peak, int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]))
        time.sleep(0.01)
threading.Thread(target=sample_memory, daemon=True).start()
model, X = itnet.ITNet(3, 11), np.load(sys.argv[1], mmap_mode="r" if sys.argv[2] == "map" else None)
start_time = time.perf_counter()
model.fit(X)
print(json.dumps({"seconds": time.perf_counter() - start_time, "MB": peak * 1024 / 1e6}))
model.save(sys.argv[1] + ".itnet")
"""
    for source in ("map", "memory"):
        measured = run_python(code, tmp_path / "rows.npy", source)
        held_out = compute_test_error(itnet.load(tmp_path / "rows.npy.itnet"))
        record("A memory map", source=source, rows=rows, **measured, error=held_out)
    (tmp_path / "rows.npy").unlink()


@pytest.mark.filterwarnings("ignore")
def test_cluster(full, monkeypatch, record):
    """Two one-thread Dask workers on loopback, with the rows already on them, against two threads, for the whole
    default fit and for one Levenberg-Marquardt iteration. The bytes are the pickled arguments and results of one
    iteration for one worker. The projection assumes that the scheduler's time for a call, measured on a tiny table,
    grows in proportion to the workers."""
    import dask.array
    from distributed import Client, LocalCluster, wait

    blocks, block_rows = (4, 1_000_000) if full else (2, 200_000)
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    traffic, original_call = [], Cluster._call_method

    def record_call(self, method, arguments):
        result = original_call(self, method, arguments)
        if method in ("optimize_latent", "accept_latent", "apply_schur_complement", "sample_latent"):
            traffic.append(len(pickle.dumps((arguments, result))))
        return result

    def time_fit(X, **options):
        start_time = time.perf_counter()
        model = ITNet(3, 11, **options).fit(X)
        return time.perf_counter() - start_time, model

    def measure_fit(X):
        seconds, model = time_fit(X)
        traffic.clear()
        report = time_fit(X, solver="lm", max_iter=4, tol=0)[1].report_
        return seconds, report.seconds["train"] / 4, compute_test_error(model)

    monkeypatch.setattr(Cluster, "_call_method", record_call)
    with LocalCluster(**settings) as cluster, Client(cluster):
        simulate = dask.delayed(lambda seed: air_heater(block_rows, random_state=seed).astype(np.float32))
        parts = [dask.array.from_delayed(simulate(seed), (block_rows, 44), np.float32) for seed in range(blocks)]
        lazy = dask.array.concatenate(parts).persist()
        wait(lazy)
        time_fit(lazy[:5000], max_iter=1)  # the workers' imports
        distributed = measure_fit(lazy)
        calls, size = len(traffic) / 4, sum(traffic) / 4
        small = ITNet(3, 11, solver="lm", max_iter=10, tol=0)
        traffic.clear()
        latency = small.fit(lazy[:5000].rechunk({0: 2500})).report_.seconds["train"] / len(traffic)
        X = lazy.compute()
    local = measure_fit(X)
    for name, (seconds, iteration, held_out) in {"two threads": local, "two workers": distributed}.items():
        speed_ratios = {"fit speed": local[0] / seconds, "iteration speed": local[1] / iteration}
        record("A cluster", on=name, rows=len(X), fit=seconds, iteration=iteration, **speed_ratios, error=held_out)
    row_seconds = 2 * (distributed[1] - calls * latency) / len(X)
    for workers in (2, 16, 128):
        overhead = calls * latency * workers / 2
        figures = {"calls": calls, "kB a worker": size / 1e3, "overhead seconds": overhead}
        needed = {"million rows a worker for 80% efficiency": 4 * overhead / row_seconds / 1e6}
        record("A cluster iteration, projected (not measured)", workers=workers, **figures, **needed)
