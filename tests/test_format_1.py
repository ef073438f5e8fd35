"""Files that the release wrote load whole, and give the outputs that the release gave.

The files in tests/format-1 are never rewritten. A new format migrates them, and adds a directory of its own.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from models import KINDS
from numpy.testing import assert_allclose

import itnet

DIRECTORY = Path(__file__).parent / "format-1"
EXPECTED = dict(np.load(DIRECTORY / "expected.npz"))


def summarize_events(events):
    return [(event["sensors"], event["kind"], event["start"], event["end"]) for event in events]


def assert_near_release(actual, expected):
    """The detector has changed, so single cells may differ by the noise: 0.2, and 1 degree in the last two columns."""
    errors = np.abs((actual - expected + 180) % 360 - 180) / np.repeat([0.2, 1], [7, 2])
    assert np.median(errors) < 0.1 and np.quantile(errors, 0.99) < 3


@pytest.mark.parametrize("kind", KINDS)
def test_each_estimator_loads(kind):
    _, method, _ = KINDS[kind]
    with np.load(DIRECTORY / "answers.npz") as expected:
        result = getattr(itnet.load(DIRECTORY / f"{kind}.itnet"), method)(expected[f"{kind}_rows"])
        assert_allclose(getattr(result, "rectified", result), expected[kind], rtol=1e-3, atol=1e-2)


def test_imputer_with_tail_model_loads():
    filled, std = itnet.load(DIRECTORY / "tail_model_imputer.itnet").impute(EXPECTED["imputer_X"], return_std=True)
    assert_allclose(filled, EXPECTED["imputer_filled"], rtol=1e-3, atol=1e-3)
    assert_allclose(std, EXPECTED["imputer_std"], rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("name", ["gaussian_process_surrogate", "network_surrogate"])
def test_surrogate_loads(name):
    surrogate = itnet.load(DIRECTORY / f"{name}.itnet")
    assert_allclose(surrogate.predict(EXPECTED["surrogate_X"]), EXPECTED[name], rtol=1e-4)
    assert_allclose(surrogate.jacobian(EXPECTED["surrogate_X"]), EXPECTED[f"{name}_jacobian"], atol=1e-3)


def test_nonlinear_monitor_with_angles_and_times_loads():
    monitor = itnet.load(DIRECTORY / "nonlinear_monitor.itnet")
    result = monitor.check(EXPECTED["monitor_X"], EXPECTED["monitor_times"])
    assert monitor.nonlinear_
    assert_near_release(result.expected, EXPECTED["monitor_expected"])
    assert np.mean(result.faulty == EXPECTED["monitor_faulty"]) > 0.99
    actual = summarize_events(event.to_dict() for event in result.events)
    assert actual == summarize_events(json.loads(EXPECTED["monitor_events"].item()))


def test_stream_resumes_with_its_open_events():
    stream = itnet.load(DIRECTORY / "nonlinear_monitor.itnet").stream(resume=DIRECTORY / "stream.itnet")
    assert [event.to_dict() for event in stream.open_events] == json.loads(EXPECTED["stream_open_events"].item())
    result = stream.check(EXPECTED["monitor_X"][100:], EXPECTED["monitor_times"][100:])
    assert_near_release(result.rectified, EXPECTED["monitor_rectified"][100:])
    ended = sorted((event for event in result.events if not event.ongoing), key=lambda event: event.start_row)
    actual = summarize_events(event.to_dict() for event in ended)
    assert actual == summarize_events(json.loads(EXPECTED["monitor_events"].item()))


@pytest.mark.processes
@pytest.mark.parametrize("module", ["itnet", "itnet.runtime"])
def test_files_load_when_all_imports_are_lazy(module):
    """Each file gets a new interpreter, so that no earlier load has registered its classes."""
    environment = os.environ | {"PYTHON_LAZY_IMPORTS": "all", "PYTHONPATH": str(Path(itnet.__file__).parents[1])}
    names = ["tail_model_imputer", "nonlinear_monitor", "gaussian_process_surrogate"]
    for name in names if module == "itnet.runtime" else names[:1]:
        code = f"import {module}, sys; print({module}.load(sys.argv[1]) is not None)"
        output = subprocess.check_output([sys.executable, "-c", code, DIRECTORY / f"{name}.itnet"], env=environment)
        assert output.strip() == b"True"
