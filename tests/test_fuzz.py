"""Files that have a valid checksum and one corrupt field are rejected, or load and can be used without a crash."""

import contextlib
import functools
import io
import json
import os
import random
import warnings
from dataclasses import replace

import numpy as np
import pytest
from models import INCOMPLETE_ROWS, ROWS, encode_npy, fit_model, read_members, write_members

import itnet
from itnet.runtime import Frozen, ModelFileError, modelfile

FUZZ_CASES = int(os.environ.get("ITNET_FUZZ_CASES", "25"))
INVALID_VALUES = [-1, 0, 1, 2**20, 2**31, 2**70, 1e308, float("nan"), None, True, "x", [], [[]], {}, {"array": "0.npy"}]
ARRAY_CHANGES = [
    lambda array: array[:-1],
    lambda array: array[..., :-1],
    lambda array: array[:0],
    lambda array: array[None],
    lambda array: array[::-1],
    lambda array: np.concatenate([array, array]),
    lambda array: array + np.ones_like(array),
    *(functools.partial(np.asarray, dtype=dtype) for dtype in (bool, np.int8, np.uint64, np.float16, np.float64)),
    *(functools.partial(np.full_like, fill_value=value) for value in np.array([0, -5, 2**30, 1e30, np.nan])),
    *(lambda array, value=value: replace_last_element(array, value) for value in (-1, -(2**30), 100, 2**30)),
]


def replace_last_element(array, value):
    array.flat[-1:] = np.array(value).astype(array.dtype)
    return array


@functools.cache
def simulate_series():
    """Return rows with an angle, a discrete, a skewed and a sparse sensor, gaps and a lasting bias."""
    rng = np.random.default_rng(0)
    X = itnet.datasets.simulate_plant(700).to_numpy()[:, :8].copy()
    X[:, 0] = (np.arange(len(X)) * 7 + rng.normal(0, 2, len(X))) % 360
    X[:, 1] = X[:, 1] > np.median(X[:, 1])
    X[:, 2] = np.exp(2 * (X[:, 3] - X[:, 3].mean()) / X[:, 3].std())
    X[rng.random(X.shape) < 0.05] = X[620:650, 4] = X[np.arange(len(X)) % 12 > 0, 6] = np.nan
    X[630:, 5] += 5 * np.nanstd(X[:, 5])
    return X


def add_excursion(X):
    """Return X with correlated tail values in two columns, which a TailModel learns."""
    X = X.copy()
    X[100:102, :2] += 30 * X.std(axis=0)[:2] * [[0.7], [1]]
    return X


@functools.cache
def fit_sample_model(name):
    X, inputs = simulate_series()[:600], np.random.default_rng(0).uniform(1, 2, (60, 3))
    outputs = np.sin(inputs @ np.arange(12).reshape(3, 4) / 4)
    match name:
        case "circular_net":
            return itnet.ITNet(2, 5, circular_components=[0], angles=[0], max_iter=5).fit(X)
        case "ITNetImputer":
            return itnet.ITNetImputer(3, 8).fit(add_excursion(ROWS))
        case "TimeSeriesImputer":
            return itnet.TimeSeriesImputer(angles=[0]).fit(X)
        case "SensorMonitor":
            return itnet.SensorMonitor(n_components=3, n_hidden=5, angles=[0]).fit(X)
        case "gaussian_process":
            return itnet.Surrogate(keep_runs=True).fit(inputs, outputs)
    return fit_model(name)


def iter_calls(model):
    """Yield calls that together pass every stored array of `model` to its kernels."""
    X = simulate_series()[610:680] if getattr(model, "columns", model).count == 8 else INCOMPLETE_ROWS[:40]
    match type(model).__name__:
        case "Reducer":
            yield lambda: model.jacobian(model.transform(X))
            yield lambda: model.reconstruct(X.astype(np.float32))
            yield lambda: model.impute(X, return_std=True)
        case "Imputer":
            yield lambda: model.impute(X, return_std=True)
        case "TemporalImputer":
            yield lambda: model.impute(X, return_std=True)
            yield lambda: model.impute(X, return_std=True, causal=True)
        case "Monitor":
            yield lambda: model.check(X, hindsight=True).latent
            yield lambda: model.stream().check(X).std
        case "OutputLayer":
            yield lambda: model.inverse_transform(model.transform(ROWS[:40]))
        case "Emulator":
            yield lambda: model.predict(ROWS[:40, :3].astype(float), return_std=True)
            yield lambda: model.predict(ROWS[:40, :3].astype(np.float32))
            yield lambda: model.jacobian(ROWS[:40, :3])
            yield lambda: model.sample_y(ROWS[:5, :3], 2)
            yield lambda: model.outside_range(ROWS[:40, :3])


def save_sample(name, path):
    if name == "monitor_stream":
        stream = fit_sample_model("SensorMonitor").stream()
        stream.check(simulate_series()[600:645])
    elif name == "imputer_stream":
        stream = fit_sample_model("TimeSeriesImputer").stream()
        for row in simulate_series()[600:645]:
            stream.push(row)
    (stream if name.endswith("_stream") else fit_sample_model(name)).save(path)


def load_calls(name, path):
    """Load the file of sample `name`, and return the calls that use it."""
    X = simulate_series()[645:]
    if name == "monitor_stream":
        stream = fit_sample_model("SensorMonitor").stream(resume=path)
        return [lambda: stream.open_events, lambda: stream.check(np.vstack([X, simulate_series()[:50]]))]
    if name == "imputer_stream":
        stream = fit_sample_model("TimeSeriesImputer").stream(resume=path)
        return [lambda: [stream.push(row, return_std=True) for row in X[:8]]]
    return list(iter_calls(itnet.runtime.load(path)))


SAMPLES = ["ITNet", "circular_net", "MaskedPCA", "ITNetImputer", "TimeSeriesImputer", "imputer_stream"]
SAMPLES += ["SensorMonitor", "monitor_stream", "RotatedPCA", "Surrogate", "gaussian_process"]


def iter_entries(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(value, dict | list):
            yield from iter_entries(value)


def list_corruptions(contents):
    """Return every (member, index of a JSON entry or None, index of a change)."""
    entries = list(iter_entries(json.loads(contents[modelfile.DOCUMENT])["model"]))
    # A changed name only makes a field or class unknown.
    indices = [index for index, (node, key) in enumerate(entries) if not isinstance(node[key], str)]
    return [(modelfile.DOCUMENT, index, change) for index in indices for change in range(len(INVALID_VALUES))] + [
        (name, None, change) for name in contents if name.endswith(".npy") for change in range(len(ARRAY_CHANGES))
    ]


def corrupt_member(contents, name, entry_index, change):
    if entry_index is None:
        return encode_npy(ARRAY_CHANGES[change](np.atleast_1d(np.load(io.BytesIO(contents[name])))))
    document = json.loads(contents[name])
    node, key = list(iter_entries(document["model"]))[entry_index]
    node[key] = INVALID_VALUES[change]
    return json.dumps(document)


def test_the_samples_hold_every_stored_class(tmp_path):
    class_names = set()
    for name in SAMPLES:
        save_sample(name, path := tmp_path / name)
        document = json.loads(read_members(path)[modelfile.DOCUMENT])
        class_names |= {node[key] for node, key in iter_entries(document) if key == "kind"}
    assert class_names == {name for name, cls in Frozen.classes.items() if cls.__module__.startswith("itnet.")}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_corrupt_field_is_rejected_or_harmless(name, tmp_path):
    save_sample(name, path := tmp_path / "plant.itnet")
    for call in load_calls(name, path):
        call()
    contents, rejected_count = read_members(path), 0
    corruptions = list_corruptions(contents)
    corruptions = random.Random(1).sample(corruptions, min(FUZZ_CASES, len(corruptions)))
    for corruption in corruptions:
        with warnings.catch_warnings(action="ignore"):
            write_members(path, contents | {corruption[0]: corrupt_member(contents, *corruption)})
            try:
                calls = load_calls(name, path)
            except ModelFileError:
                rejected_count += 1
                continue
            for call in calls:
                with contextlib.suppress(ValueError, OverflowError):
                    call()
    assert rejected_count > len(corruptions) / 4


@pytest.mark.parametrize("name", ["plant.row", "faults.start_row", "events.n_repaired_rows"])
def test_a_row_index_that_would_overflow_is_rejected(name, tmp_path):
    save_sample("monitor_stream", path := tmp_path / "stream.itnet")
    state = itnet.runtime.load(path)
    arrays = dict(zip(state.array_names, state.arrays))
    arrays[name] = np.full_like(arrays[name], -(2**63))
    with pytest.raises(ValueError, match=name):
        replace(state, arrays=tuple(arrays.values()))


def test_a_boolean_circular_index_is_rejected():
    with pytest.raises(ValueError, match="circular"):
        replace(fit_sample_model("circular_net").model_.net, circular=(True,))
