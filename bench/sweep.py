"""Time every public method through every interface, and print the rows as JSON.

It is a script because ITCORE_ISA is read at import. Its arguments are the cells of a large input, and optionally the
estimators to sweep.
"""

import functools
import json
import sys
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import polars as pl

import itnet
from bench.shapes import generate_time_series

CALL_SECONDS = 10e-6  # the least that a checked call from Python can be expected to cost
MEMORY_RATE, ARITHMETIC_RATE = "bytes a second", "multiply-adds a second"
INTERFACES: dict[str, Callable[[np.ndarray], Any]] = {
    "float64": np.asarray,
    "float32": lambda X: X.astype(np.float32),
    "Fortran": np.asfortranarray,
    "pandas": lambda X: pd.DataFrame(X).add_prefix("tag"),
    "Polars": lambda X: pl.DataFrame(X, [f"tag{i}" for i in range(X.shape[1])], orient="row", nan_to_null=True),
    "runtime": np.asarray,
}
FRAME_INTERFACES = ("pandas", "Polars")
F, H, CODEBOOK_SIZE, EVALUATIONS = 3, 11, 256, 3
ESTIMATORS: dict[str, Callable[[], Any]] = {
    "ITNet": lambda: itnet.ITNet(F, H),
    "circular ITNet": lambda: itnet.ITNet(F, H, circular_components=[0]),
    "MaskedPCA": lambda: itnet.MaskedPCA(F),
    "ITNetImputer": lambda: itnet.ITNetImputer(n_components=F, n_hidden=H),
    "TimeSeriesImputer": lambda: itnet.TimeSeriesImputer(),
    "SensorMonitor": lambda: itnet.SensorMonitor(n_components=F, n_hidden=H),
    "RotatedPCA": lambda: itnet.RotatedPCA(F),
    "Surrogate": lambda: itnet.Surrogate(max_iter=2, keep_runs=True),
}
SENSOR_COUNTS, MAX_FRAME_SENSORS = (5, 44, 300), 44
TRAINING_ROWS, WINDOW_ROWS, MAX_SAMPLED_ROWS = 1500, 50, 1000
MAX_WORK_PER_CELL = 100  # multiply-adds; a costlier method gets fewer rows
GROUP_SIZE, SMOOTHER_ITERATIONS, GATE_WEIGHTS = 48, 5, 400  # of the temporal model


class Case(NamedTuple):
    """A call, with its multiply-adds and output values a row. `source` is "rows", "latent", "windows" or "stream"."""

    method: str
    work: float
    n_outputs: int
    option: str | None = None  # a keyword argument to set to True
    source: str = "rows"


def measure_best_seconds(work: Callable[[], Any], budget: float = 0.002, runs: int = 2) -> float:
    """Of at least that many runs: the first touch of fresh memory can cost more than the work."""
    times: list[float] = []
    while sum(times[runs - 1 :]) < budget or len(times) < runs:
        start_time = time.perf_counter()
        work()
        times.append(time.perf_counter() - start_time)
    return min(times)


def measure_peak_bytes(work: Callable[[], Any]) -> int:
    """Of NumPy's allocations, the result included."""
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def measure_machine_rates() -> dict[str, float]:
    """Of copying into fresh memory, and of the fused training pass on a wide net."""
    from bench.kernel_rate import measure_pass_gflops

    block = np.ones(20_000_000)
    return {
        MEMORY_RATE: 2 * block.nbytes / measure_best_seconds(block.copy, 0.5),
        ARITHMETIC_RATE: measure_pass_gflops(8, 64, 250, 0) * 1e9 / 2,
    }


def list_cases(kind: str, model: Any, n: int, gaps: bool) -> list[Case]:
    """Float64 work counts twice."""
    h, codebook_size = (F, 1) if kind == "MaskedPCA" else (H, CODEBOOK_SIZE)
    n_observed = n if gaps else min(h, n)
    project = h * n + codebook_size * (min(h, n) + gaps * n / 10) + EVALUATIONS * n_observed * (1 + F) * (h + F)
    condition = 2 * n * min(n, 128) * (1 + F)
    fill, lag_product = gaps * (project + condition), n * min(n, GROUP_SIZE)
    match kind:
        case "circular ITNet":
            return [Case("transform", project, F), Case("inverse_transform", h * n, n, source="latent")]
        case "ITNet" | "MaskedPCA":
            masked = 7 * (h * n + codebook_size * (min(h, n) + n / 7) + EVALUATIONS * n * (1 + F) * (h + F))
            return [
                Case("transform", project, F),
                Case("reconstruct", project + h * n, n),
                Case("impute", fill, n),
                Case("score", masked, 0),
                Case("inverse_transform", h * n, n, source="latent"),
                Case("jacobian", F * h * n, F * n, source="latent"),
            ]
        case "ITNetImputer":
            return [Case("transform", fill, n), Case("impute", fill, 2 * n, "return_std")]
        case "TimeSeriesImputer":
            predict = (len(model.lags_) + 1) * lag_product
            shared = fill + gaps * GATE_WEIGHTS * n / 10
            smooth, causal = shared + gaps * 2 * SMOOTHER_ITERATIONS * predict, shared + 2 * predict
            return [
                Case("transform", smooth, n),
                Case("impute", smooth, 2 * n, "return_std"),
                Case("impute", smooth, n, source="windows"),
                Case("impute", causal, n, "causal"),
                Case("push", causal, n, source="stream"),
            ]
        case "SensorMonitor":
            check = project + condition + 2 * 3 * lag_product
            return [
                Case("check", check, 2 * n),
                Case("check", 3 * check, 2 * n, "hindsight"),
                Case("push", check, 2 * n, source="stream"),
            ]
        case "RotatedPCA":
            return [
                Case("transform", 2 * F * n * (1 + gaps * F), F),
                Case("inverse_transform", 2 * F * n, n, source="latent"),
            ]
    frozen = model.model_
    kernels = sum(part.coefficients.size + 20 * len(part.points) for part in frozen.expansions)  # 20 for a Matern
    work = frozen.nets.size + n * model.n_components_ + kernels
    error_work = 2 * len(frozen.error_model.residuals) * (20 + n)
    cases = [
        Case("predict", work, n),
        Case("predict", work + error_work, 2 * n, "return_std"),
        Case("sample_y", work + error_work + MAX_SAMPLED_ROWS**2 / 3, n),  # a Cholesky factor over the rows
        Case("jacobian", F * work, F * n),
        Case("score", work, n),  # this and the next read n values
        Case("errors", work + 4 * n * model.n_components_, n),
        Case("outside_range", 0, 0),
    ]
    return [case._replace(source="latent") for case in cases]


def bind_call(case: Case, model: Any, interface: str, rows: np.ndarray, targets: np.ndarray) -> Callable[[], Any]:
    convert, owner = INTERFACES[interface], model.model_ if interface == "runtime" else model
    if case.source == "stream":
        row = convert(rows)
        row = row.iloc[0] if interface == "pandas" else row.row(0, named=True) if interface == "Polars" else row[0]
        return functools.partial(owner.stream().push, row)
    X = convert(rows).reshape(-1, WINDOW_ROWS, rows.shape[1]) if case.source == "windows" else convert(rows)
    arguments = [X, convert(targets)] if case.method in ("score", "errors") and case.source == "latent" else [X]
    return functools.partial(getattr(owner, case.method), *arguments, **({case.option: True} if case.option else {}))


def list_row_counts(case: Case, interface: str, n: int, cells: int) -> list[int]:
    """The largest size goes through one interface. The others get a tenth, which also shows the growth."""
    if case.source == "stream":
        return [1]
    large = min(1_000_000, int(cells / max(n, case.work / MAX_WORK_PER_CELL)))
    large = MAX_SAMPLED_ROWS if case.method == "sample_y" else max(large // 500, 1) * 500
    counts = [1, *([1000, large // 10, large] if interface == "float64" else [large // 10])]
    if case.source == "windows":
        return [] if interface in FRAME_INTERFACES else sorted({max(count, WINDOW_ROWS) for count in counts})
    return sorted(set(counts))


def sweep_estimator(kind: str, n: int, cells: int, rates: dict[str, float]) -> Iterator[dict[str, Any]]:
    complete = generate_time_series(max(min(1_000_000, cells // n), TRAINING_ROWS), n)
    latent = np.random.default_rng(0).uniform(-1, 1, (len(complete), F))
    incomplete = np.where(np.random.default_rng(0).random(complete.shape, np.float32) < 0.1, np.nan, complete)
    incomplete[0, 0] = np.nan
    training = [latent[:TRAINING_ROWS]] * (kind == "Surrogate") + [complete[:TRAINING_ROWS]]
    array_model = ESTIMATORS[kind]().fit(*training)
    models = {interface: array_model for interface in INTERFACES if interface not in FRAME_INTERFACES}
    if n <= MAX_FRAME_SENSORS:
        models |= dict.fromkeys(FRAME_INTERFACES, ESTIMATORS[kind]().fit(*map(INTERFACES["pandas"], training)))
    for gaps in (False, True):
        for case in list_cases(kind, array_model, n, gaps):
            if case.source == "latent" and gaps:
                continue
            source = latent if case.source == "latent" else incomplete if gaps else complete
            details = case.option or ("windows" if case.source == "windows" else None)
            label = f"{kind}.{case.method}" + (f", {details}" if details else "")
            for interface, model in models.items():
                if interface == "runtime" and not (case.source != "stream" and hasattr(model.model_, case.method)):
                    continue
                for rows in list_row_counts(case, interface, n, cells):
                    call = bind_call(case, model, interface, source[:rows], complete[:rows])
                    byte_count = rows * (source.shape[1] + case.n_outputs) * (4 if interface == "float32" else 8)
                    limit = max(byte_count / rates[MEMORY_RATE], rows * case.work / rates[ARITHMETIC_RATE])
                    result = {"method": label, "interface": interface, "rows": rows, "sensors": n, "gaps": gaps}
                    if interface == "float64" and rows > 1:
                        result["bytes"] = measure_peak_bytes(call)
                    seconds = measure_best_seconds(call, runs=2 if rows == 1 else 1)
                    yield result | {"ms": 1e3 * seconds, "over limit": seconds / (CALL_SECONDS + limit)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # of rows with no readings, and of scoring one row
    kinds, rates = sys.argv[2:] or ESTIMATORS, measure_machine_rates()
    sweeps = (sweep_estimator(kind, n, int(sys.argv[1]), rates) for kind in kinds for n in SENSOR_COUNTS)
    print(json.dumps([row for sweep in sweeps for row in sweep]))
