"""Surrogate against the output-rotation paper and against other emulators."""

import time
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import pytest

from bench.rivals import emulators, rprop_epoch
from bench.shapes import compute_rms
from itnet import RotatedPCA, Surrogate
from itnet.datasets import SONAR_INPUTS, sonar_reverberation
from itnet.demo import rotation

PAPER_PARAMETERS: dict[str, Any] = {
    "n_hidden": (40,),
    "n_components": 50,
    "solver": "rprop",
    "loss": "target",
    "output": "sigmoid",
}


def time_call(fit, *arguments):
    start_time = time.perf_counter()
    return fit(*arguments), time.perf_counter() - start_time


@pytest.fixture(scope="module")
def sonar(full):
    return *sonar_reverberation(20_000 if full else 3000), *sonar_reverberation(10_000, random_state=1)


@pytest.fixture(scope="module")
def sonar_models(sonar, full):
    """Ours and PyTorch's, each with the seconds that it took to fit."""
    X, Y, *_ = sonar
    emulators.fit_pytorch(X[:256], Y[:256], epochs=1)  # its imports are free
    return time_call(Surrogate().fit, X, Y), time_call(
        partial(emulators.fit_pytorch, epochs=200 if full else 100), X, Y
    )


def test_reproduction(full, record):
    """Table 1 of the output-rotation paper on simulated sonar reverberation: 30-40-50 sigmoid nets and 50 components.
    The full size is the paper's: 20,000 training and 10,000 test rows, 10,000 RPROP epochs and seven nets a treatment.
    The interval is the 95% one for the mean RMS test error. Tolerance is Eq. 8 with errors of 0.1. The paper's data is
    not public, so compare the ratios. Target: random rotation at most 0.85 of none.
    """
    table = rotation.compute_table_1(rotation.FULL if full else rotation.QUICK)
    for row in table:
        columns = {
            "rotation": row.rotation or "none",
            "test RMS (dB)": row.error,
            "interval from": row.interval[0],
            "to": row.interval[1],
            "ratio to none": row.error / table[0].error,
            "paper's ratio": sum(rotation.PAPER_INTERVALS[row.rotation]) / sum(rotation.PAPER_INTERVALS[None]),
            "tolerance": row.tolerance,
        }
        record("Output rotation: the paper's Table 1", **columns)
    assert table[1].error < table[0].error


def test_rprop_epoch(sonar, measure_seconds, record):
    """One full-batch RPROP epoch of the paper's 30-40-50 net on sonar rows, in float32 on all cores. Ours is timed
    between callbacks inside `Surrogate.fit`. NumPy and PyTorch run hand-written backprop in place, and JAX one jitted
    update. Each figure is the best epoch; GFLOP/s counts the five matrix products alone.
    Target: 4x the fastest rival.
    """
    X, Y, *_ = sonar
    timestamps = []
    Surrogate(**PAPER_PARAMETERS, max_iter=300, callback=lambda _: timestamps.append(time.perf_counter())).fit(X, Y)
    itnet_seconds = np.diff(timestamps).min()
    inputs, targets = (X - X.mean(0)) / X.std(0), RotatedPCA(50).fit_transform(Y).astype(np.float32)
    rivals = {
        "NumPy": rprop_epoch.prepare_numpy_epoch,
        "PyTorch": rprop_epoch.prepare_pytorch_epoch,
        "JAX": rprop_epoch.prepare_jax_epoch,
    }
    seconds = {"itnet": itnet_seconds} | {
        name: measure_seconds(rival(inputs, targets, 40), 1) for name, rival in rivals.items()
    }
    operations = 2 * len(X) * (2 * 31 * 40 + 2 * 41 * 50 + 40 * 50)
    for name, epoch in seconds.items():
        columns = {"ms": 1e3 * epoch, "GFLOP/s": operations / epoch / 1e9, "times ours": epoch / itnet_seconds}
        record("Surrogate: one RPROP epoch", library=name, rows=len(X), **columns)


def test_default_on_sonar(sonar, sonar_models, full, record):
    """The whole fit, PCA included, and the RMS error on 10,000 other rows. PyTorch is PCA and 3 x 128 SiLU with fused
    AdamW, warm-up, cosine decay and batches of 256 for 200 epochs (100 at the quick size), at the best learning rate
    and weight decay that we found. Target: `Surrogate()` reaches its error in a fifth of its time, and within 30 s.
    """
    X, Y, X_test, Y_test = sonar
    (model, itnet_seconds), pytorch = sonar_models
    fits = {
        "Surrogate()": (model.predict, itnet_seconds),
        "PyTorch": pytorch,
        "MLPRegressor": time_call(partial(emulators.fit_mlp_regressor, epochs=100 if full else 10), X, Y),
    }
    for name, (predict, seconds) in fits.items():
        columns = {
            "test RMS (dB)": compute_rms(predict(X_test) - Y_test),
            "fit (s)": seconds,
            "times ours": seconds / itnet_seconds,
        }
        record("Surrogate: the default on sonar", emulator=name, rows=len(X), **columns)


def test_prediction(sonar, sonar_models, measure_seconds, record):
    """From inputs in their own units to 600 float32 outputs, with the two emulators of the sonar table. PyTorch runs
    in inference mode, from NumPy to NumPy. Targets: one row 5x faster than PyTorch, and bulk no slower.
    """
    (model, _), (pytorch, _) = sonar_models
    for rows in (1, 100, 10_000):
        X = sonar[2][:rows]
        frame = pd.DataFrame(X, columns=list(SONAR_INPUTS))
        calls = {
            "PyTorch": partial(pytorch, X),
            "estimator": partial(model.predict, X),
            "runtime": partial(model.model_.predict, X),
            "runtime, DataFrame": partial(model.model_.predict, frame),
        }
        micros = {f"{name} (µs)": 1e6 * measure_seconds(call) for name, call in calls.items()}
        speed_up = micros["PyTorch (µs)"] / micros["estimator (µs)"]
        record("Surrogate: prediction", rows=rows, **micros, **{"PyTorch / estimator": speed_up})


@pytest.mark.parametrize("name", ["heavy_ion", "unsteady_heat"])
def test_public_simulators(name, data, full, measure_seconds, record):
    """RMS test error in data units, and with each output in its own standard deviations. heavy_ion has its own test
    set; of unsteady_heat's runs every fifth is held out whole. The Gaussian process has Matern 5/2 kernels with length
    scales for each of 12 components (3 at the quick size) and each input. PyTorch is the sonar table's net at the
    best of six settings of epochs and weight decay (one at the quick size), chosen on the test set itself, and its
    time is that of the one fit. Target: `Surrogate()` at least as accurate as both.
    """
    file = np.load(data / "simulators" / f"{name}.npz")
    test = file["labels"] == 1 if name == "heavy_ion" else file["labels"] % 5 == 0
    X, Y, X_test, Y_test = file["X"][~test], file["Y"][~test], file["X"][test], file["Y"][test]
    settings = product((300, 2000, 10_000), (0.0, 0.3)) if full else [(1000, 0.01)]
    nets = [
        time_call(partial(emulators.fit_pytorch, epochs=steps // -(-len(X) // 256), weight_decay=decay), X, Y)
        for steps, decay in settings
    ]
    process = (
        emulators.fit_gaussian_process
        if full
        else partial(emulators.fit_gaussian_process, components=3, tuning_rows=150)
    )
    groups = None if name == "heavy_ion" else file["labels"][~test]
    fits = {
        "Surrogate()": time_call(lambda: Surrogate().fit(X, Y, groups=groups).predict),
        "PyTorch": min(nets, key=lambda net: compute_rms(net[0](X_test) - Y_test)),
        "PCA + Gaussian process": time_call(process, X, Y),
        "MLPRegressor": time_call(partial(emulators.fit_mlp_regressor, epochs=200 if full else 10), X, Y),
    }
    std = Y.std(axis=0)
    for emulator, (predict, seconds) in fits.items():
        errors = predict(X_test) - Y_test
        columns = {
            "test RMS": compute_rms(errors),
            "standardized": compute_rms(errors[:, std > 0] / std[std > 0]),
            "fit (s)": seconds,
            "1,000 rows (ms)": 1e3 * measure_seconds(partial(predict, np.resize(X_test, (1000, X.shape[1]))), 0.1),
            "one row (µs)": 1e6 * measure_seconds(partial(predict, X_test[:1]), 0.1),
        }
        record("Surrogate: public simulators", data=name, emulator=emulator, **columns)
