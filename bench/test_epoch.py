"""The cost of one epoch."""

import json
import os
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_limits

import itcore
from bench.rivals import net_jax, net_numpy, net_torch
from bench.rivals.input_training import initialize_with_pca
from bench.shapes import generate_plant_data, standardize_columns
from itnet import ITNet

RIVALS = {"JAX": net_jax, "PyTorch": net_torch, "NumPy": net_numpy}
SOLVERS = ("gradient", "rprop", "lbfgs")
SHAPES = [
    (3, 11, 44, 1000),
    (3, 11, 44, 100_000),
    (3, 11, 44, 1_000_000),
    (1, 5, 7, 50_000),
    (2, 17, 13, 3001),
    (3, 33, 44, 10_000),
    (5, 23, 101, 20_000),
    (8, 64, 250, 20_000),
]


@pytest.mark.parametrize(("f", "h", "n", "rows"), SHAPES)
def test_epoch(f, h, n, rows, full, benchmark, measure_seconds, record):
    """Ours is a whole epoch inside `ITNet.fit`, with its updates and bookkeeping: the training phase's time over its
    iterations. A rival's is one bare float32 gradient, the best of many calls, and of one or two threads where that
    can be set. "Whole call" divides all of `fit`, set-up included, by the epochs of a run of about two seconds.
    Ours trains complete rows in their principal subspace where that is smaller, which the rivals do not; "all outputs"
    is the gradient solver without that. Times are in microseconds, and ratios are against the fastest rival."""
    if rows > 100_000 and not full:
        pytest.skip("full size only")
    X = generate_plant_data(rows, n, f)
    scaled = standardize_columns(X)
    initial = initialize_with_pca(scaled, f, h)
    times: dict[str, float] = {}
    for name, rival in RIVALS.items():
        compute = rival.prepare_gradient(scaled, initial)
        compute()
        for threads in (1, 2):
            torch.set_num_threads(threads)
            with threadpool_limits(threads, "blas"):
                times[name] = min(times.get(name, 1e9), 1e6 * measure_seconds(compute, 0.3 if full else 0.05))
    fastest = min(times.values())
    time.sleep(0.2)  # the rivals' threads spin for a while

    def fit(solver, seconds, values=X):
        return ITNet(f, h, solver=solver, tol=0, max_iter=int(8e6 * seconds / fastest) + 100, init="pca").fit(values)

    for solver in SOLVERS:
        reports = [fit(solver, 0.15).report_ for _ in range(2 if full else 1)]
        times[solver] = min(1e6 * report.seconds["train"] / report.n_iter for report in reports)
    incomplete = X.copy()
    incomplete[0, 0] = np.nan
    report = fit("gradient", 0.15, incomplete).report_
    times["all outputs"] = 1e6 * report.seconds["train"] / report.n_iter
    model = benchmark.pedantic(fit, ("gradient", 2 if full else 0.2))
    total_microseconds = 1e6 * benchmark.stats["min"] / model.n_iter_
    ratios = {f"{solver} ratio": fastest / times[solver] for solver in (*SOLVERS, "all outputs")}
    record(
        "One epoch",
        net=f"{f}-{h}-{n}",
        rows=rows,
        **times,
        **ratios,
        **{"whole call ratio": fastest / total_microseconds},
    )


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("instruction_set", itcore.INSTRUCTION_SETS)
def test_arithmetic_rate(instruction_set, threads, record):
    """GFLOP/s of the fused pass on 20,000 rows, counting only the three products of each layer, beside OpenBLAS's
    sgemm of order 1,536 with its kernel for the same instruction set."""
    kernel = {"baseline": "Nehalem", "avx2": "Haswell", "avx512": "SkylakeX"}[instruction_set]
    environment = os.environ | {"ITCORE_ISA": instruction_set, "OPENBLAS_CORETYPE": kernel}
    output = subprocess.check_output([sys.executable, "-m", "bench.kernel_rate", str(threads)], env=environment)
    record("Arithmetic rate", instruction_set=instruction_set, threads=threads, **json.loads(output))


@pytest.mark.parametrize("solver", ["auto", *SOLVERS])
def test_memory(solver, full, record):
    """The peak of NumPy's allocations during a 3-11-44 fit, beyond the caller's float64 array."""
    X = generate_plant_data(1_000_000 if full else 100_000)
    tracemalloc.start()
    ITNet(3, 11, solver=solver, max_iter=3).fit(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    beyond = {"float32 numbers per latent input, beyond one float32 copy": (peak / 4 - X.size) / (3 * len(X))}
    record("Memory of a fit", solver=solver, rows=len(X), MB=peak / 1e6, **beyond)
