"""Surrogate on standard functions: accuracy, interval coverage, sensitivity, calibration and new runs."""

import time
import warnings
from functools import partial
from statistics import geometric_mean

import numpy as np
import pytest
from scipy.stats import qmc

from bench.rivals import emulators
from bench.rivals.calibrators import SurmiseCalibrator
from bench.shapes import compute_rms
from bench.simulators import SIMULATORS
from itnet import Surrogate
from itnet.training.surrogate.sampler import compute_diagnostics

DATA_SETS = (*SIMULATORS, "heavy_ion", "unsteady_heat")
ISHIGAMI_FIRST_ORDER, ISHIGAMI_TOTAL_ORDER = [0.3139, 0.4424, 0], [0.5576, 0.4424, 0.2437]


def load_runs(request, name, n_runs):
    """Return training inputs and outputs, then test inputs and outputs."""
    if name in SIMULATORS:
        return *SIMULATORS[name].sample_design(n_runs, seed=n_runs + 1), *SIMULATORS[name].sample_design(1000)
    file = np.load(request.getfixturevalue("data") / "simulators" / f"{name}.npz")
    is_test = file["labels"] == 1 if name == "heavy_ion" else file["labels"] % 5 == 0
    rows = np.random.default_rng(1).permutation(np.flatnonzero(~is_test))[:n_runs]
    return file["X"][rows], file["Y"][rows], file["X"][is_test], file["Y"][is_test]


@pytest.fixture(scope="module")
def accuracy_rows():
    return []


@pytest.mark.parametrize("name", DATA_SETS)
def test_accuracy(name, request, full, accuracy_rows, record):
    """RMS test error over the outputs' deviation, from a Latin hypercube or a random sample of a public set's rows.
    The rivals are PCA with a Matern 5/2 process for each of up to 30 components, and thin-plate interpolation.
    The quick size has 500 runs only for single outputs, since the rival takes minutes on the others.
    Targets: the ratio to the better rival is at most 0.7 on the geometric mean and never above 1.05, and the 95%
    intervals cover 90 to 98% of the test values.
    """
    for n_runs in (30, 100, 500):
        X, Y, X_test, Y_test = load_runs(request, name, n_runs)
        if n_runs > 100 and Y.shape[1] > 1 and not full:
            continue
        start_time = time.perf_counter()
        surrogate = Surrogate().fit(X, Y)
        seconds, (predicted, std) = time.perf_counter() - start_time, surrogate.predict(X_test, return_std=True)
        rivals = emulators.fit_gaussian_process(X, Y, components=30), emulators.fit_thin_plate(X, Y)
        deviation = compute_rms(Y_test - Y_test.mean(axis=0))
        error, *rival_errors = (
            compute_rms(values - Y_test) / deviation for values in (predicted, *(rival(X_test) for rival in rivals))
        )
        columns = {
            "ours": error,
            "held-out estimate": surrogate.validation_.relative_error,
            "PCA + Matern": rival_errors[0],
            "thin plate": rival_errors[1],
            "ratio": error / min(rival_errors),
            "coverage": np.mean((np.abs(predicted - Y_test) <= 1.96 * std)[:, Y_test.std(axis=0) > 1e-12]),
            "fit (s)": seconds,
        }
        record("Surrogate: accuracy and coverage", simulator=name, runs=len(X), **columns)
        accuracy_rows.append(columns)


def test_accuracy_summary(accuracy_rows, record):
    """The cases of the table above, against its targets."""
    ratios = [row["ratio"] for row in accuracy_rows] or pytest.skip("needs test_accuracy")
    columns = {
        "cases": len(ratios),
        "geometric mean of the ratios": geometric_mean(ratios),
        "largest ratio": max(ratios),
        "coverage below 90%": sum(row["coverage"] < 0.9 for row in accuracy_rows),
        "coverage above 98%": sum(row["coverage"] > 0.98 for row in accuracy_rows),
    }
    record("Surrogate: summary of accuracy and coverage", **columns)


def test_smooth_field(record):
    """RMS test error over the outputs' deviation for a noise-free wave of two inputs, with 200 outputs and 20 more that
    are constant up to round-off. Target: 1e-6.
    """

    def simulate_wave(X):
        boundary = 1 + 2e-16 * rng.integers(-2, 3, (len(X), 20))
        return np.c_[np.sin(3 * X[:, :1] * np.linspace(0, 1, 200) + X[:, 1:]), boundary]

    rng = np.random.default_rng(0)
    X, X_test = rng.random((300, 2)), rng.random((1000, 2))
    Y_test = simulate_wave(X_test)
    error = Surrogate().fit(X, simulate_wave(X)).errors(X_test, Y_test).data
    record("Surrogate: a smooth field", runs=len(X), error=error / compute_rms(Y_test - Y_test.mean(axis=0)))


@pytest.mark.parametrize("name", DATA_SETS)
def test_prediction(name, request, measure_seconds, record):
    """A default model of 300 runs, against PyTorch's PCA and 3 x 128 net, which computes in float32 whatever its input.
    Float64 input makes ours compute and return float64. Bulk is 10,000 rows on all cores, and one row is float64.
    Targets: about 10 µs for one row, and bulk no slower than PyTorch.
    """
    X, Y, X_test, _ = load_runs(request, name, 300)
    bulk = np.resize(X_test, (10_000, X.shape[1]))
    pytorch, columns = emulators.fit_pytorch(X, Y, epochs=1), {}
    for dtype in ("float32", "float64"):
        surrogate, rows = Surrogate().fit(X.astype(dtype), Y.astype(dtype)), bulk.astype(dtype)
        columns[f"{dtype} (ms)"] = 1e3 * measure_seconds(partial(surrogate.predict, rows), 0.15)
    columns["one row (µs)"] = 1e6 * measure_seconds(partial(surrogate.predict, rows[:1]), 0.05)
    columns["PyTorch (ms)"] = 1e3 * measure_seconds(partial(pytorch, bulk.astype("float32")), 0.15)
    columns |= {
        f"PyTorch / {kind}": columns["PyTorch (ms)"] / columns[f"{kind} (ms)"] for kind in ("float32", "float64")
    }
    record("Surrogate: prediction by default models", simulator=name, outputs=Y.shape[1], **columns)


def test_sobol_indices(record):
    """The largest error of the Ishigami function's indices, from 400 runs. Target: 0.02."""
    indices = Surrogate().fit(*SIMULATORS["Ishigami"].sample_design(400)).compute_sobol_indices()
    columns = {
        "first order": np.abs(indices.first_order - ISHIGAMI_FIRST_ORDER).max(),
        "total order": np.abs(indices.total_order - ISHIGAMI_TOTAL_ORDER).max(),
    }
    record("Surrogate: error of Sobol indices", **columns)


@pytest.mark.parametrize("name", ["spill", "front", "field"])
def test_calibration(name, full, record):
    """The fraction of true inputs within their central posterior intervals, for a surrogate of 60 runs and noise of 2%
    of the outputs' deviation. Target: 90% coverage.
    """
    simulator, rng = SIMULATORS[name], np.random.default_rng(0)
    X, Y = simulator.sample_design(60, seed=1)
    surrogate, noise_std = Surrogate().fit(X, Y), 0.02 * compute_rms(Y - Y.mean(axis=0))
    ranks, sizes, start_time = [], [], time.perf_counter()
    for inputs, outputs in zip(*simulator.sample_design(100 if full else 8)):
        with warnings.catch_warnings(action="ignore"):
            posterior = surrogate.calibrate_inputs(rng.normal(outputs, noise_std), noise_std)
        ranks.append((posterior.samples < inputs).mean(axis=0))
        sizes.append(posterior.effective_sample_size.min())
    columns = {f"{level:.0%} intervals": np.mean(np.abs(np.array(ranks) - 0.5) < level / 2) for level in (0.9, 0.95)}
    columns["seconds per 1,000 effective samples"] = 1000 * (time.perf_counter() - start_time) / sum(sizes)
    record("Surrogate: calibration", simulator=name, **columns)


def count_effective_samples(chains):
    """Return the least effective sample size of the inputs, for (n_steps, n_chains, n_inputs) of dependent chains."""
    means = chains.mean(axis=1, keepdims=True)
    return np.min(compute_diagnostics(means)[1] * chains.var(axis=(0, 1)) / means.var(axis=(0, 1)))


@pytest.mark.parametrize("name", ["spill", "front", "field"])
def test_calibration_speed(name, full, record):
    """Seconds per 1,000 effective samples of the slowest input, for one observation of the table above and without
    the emulators' fits. surmise has a PCGPwM emulator and the Woodbury likelihood. Its Metropolis chain starts at the
    true inputs, with steps that are shaped by our posterior and then tuned, free of charge. Its 8 tempered
    Langevin chains exchange their states, so their effective size is estimated from their mean.
    Target: 20 times faster than the faster of the two.
    """
    if name == "spill" and not full:
        pytest.skip("needs --full")
    simulator = SIMULATORS[name]
    (X, Y), (inputs, outputs) = simulator.sample_design(60, seed=1), simulator.sample_design(1)
    surrogate, noise_std = Surrogate().fit(X, Y), 0.02 * compute_rms(Y - Y.mean(axis=0))
    observed = np.random.default_rng(0).normal(outputs[0], noise_std)
    start_time = time.perf_counter()
    posterior = surrogate.calibrate_inputs(observed, noise_std)
    seconds = {"ours": 1000 * (time.perf_counter() - start_time) / posterior.effective_sample_size.min()}

    scale_points = partial(qmc.scale, l_bounds=simulator.low, u_bounds=simulator.high, reverse=True)
    is_varying = Y.std(axis=0) > 1e-12  # surmise refuses constant outputs
    rival, observation = SurmiseCalibrator(scale_points(X), Y[:, is_varying]), (observed[is_varying], noise_std)
    conditional_std = np.linalg.inv(np.cov(posterior.samples.T)).diagonal() ** -0.5
    step_sizes = conditional_std / np.subtract(simulator.high, simulator.low)
    tuning = rival.tune_metropolis(*observation, scale_points(inputs)[0], step_sizes)
    samplers = {
        "Metropolis": partial(rival.sample_metropolis, *observation, 10_000 if full else 500, *tuning),
        "Langevin": partial(rival.sample_langevin, *observation, 500 if full else 60),
    }
    for sampler, draw_chains in samplers.items():
        start_time = time.perf_counter()
        chains = draw_chains()
        seconds[f"surmise, {sampler}"] = 1000 * (time.perf_counter() - start_time) / count_effective_samples(chains)
    speed_up = min(seconds[f"surmise, {sampler}"] for sampler in samplers) / seconds["ours"]
    record("Surrogate: calibration against surmise", simulator=name, **seconds, **{"speed-up": speed_up})


@pytest.mark.parametrize("name", ["spill", "front"])
def test_suggested_runs(name, full, record):
    """Mean RMS test error of a Latin hypercube of 150 runs, and of 105 runs: a hypercube of 45, then two batches of 30
    from `suggest_runs`. Target: a ratio of at most 1.
    """
    simulator, errors = SIMULATORS[name], []
    X_test, Y_test = simulator.sample_design(1000)
    for seed in range(1, 9 if full else 3):
        hypercube, sequential = (Surrogate().fit(*simulator.sample_design(n_runs, seed)) for n_runs in (150, 45))
        for _ in range(2):
            X = sequential.suggest_runs(30, dict(enumerate(zip(simulator.low, simulator.high))))
            sequential.partial_fit(X, simulator.simulate(X))
        errors.append([model.errors(X_test, Y_test).data for model in (hypercube, sequential)])
    baseline, error = np.mean(errors, axis=0)
    record("Surrogate: suggested runs", simulator=name, hypercube=baseline, suggested=error, ratio=error / baseline)
