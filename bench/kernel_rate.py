"""Print the training pass's and sgemm's GFLOP/s as JSON. It is a script because ITCORE_ISA is read at import."""

import json
import sys
import time
import timeit

import numpy as np
from threadpoolctl import threadpool_limits

from itcore import tiles
from itcore.network.decoder import Shape
from itcore.network.training_kernel import TrainingKernel

ROWS = 20_000


def measure_pass_gflops(f: int, h: int, n: int, threads: int) -> float:
    rng, shape = np.random.default_rng(0), Shape(f, h, n)
    targets, inputs = tiles.pack(rng.random((ROWS, n))), tiles.pack(rng.random((ROWS, f)), padding=0)
    passes, weights = (
        TrainingKernel(shape, ROWS, targets, inputs, n_threads=threads),
        rng.standard_normal(shape.n_weights),
    )
    return (
        6e-9
        * ROWS
        * h
        * (f + n)
        / min(timeit.repeat(lambda: passes.apply_gradient_step(weights, 0), number=1, repeat=100))
    )


def measure_sgemm_gflops(threads: int) -> float:
    square = np.ones((1536, 1536), np.float32)
    with threadpool_limits(threads, "blas"):
        return 2e-9 * 1536**3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=3))


if __name__ == "__main__":
    time.sleep(0.5)  # OpenBLAS's threads spin for a while after the import
    threads = int(sys.argv[1])
    rates = {
        f"{f}-{h}-{n}": measure_pass_gflops(f, h, n, threads) for f, h, n in [(3, 11, 44), (3, 33, 44), (8, 64, 250)]
    }
    sgemm = measure_sgemm_gflops(threads)
    print(json.dumps({**rates, "sgemm": sgemm} | {f"{net} / sgemm": rate / sgemm for net, rate in rates.items()}))
