"""The API reference lists every public name, its docstrings describe every parameter, and their examples run."""

import ast
import doctest
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
from numpydoc.docscrape import NumpyDocString

import itnet

REFERENCE = "".join(path.read_text("utf-8") for path in sorted((Path(__file__).parents[1] / "docs/api").glob("*.rst")))
MEMBERS = {
    name: members.split(", ") if members else []
    for name, members in re.findall(r"^\.\. auto\w+:: ([\w.]+).*\n(?: +:members: (.*))?", REFERENCE, re.M)
}
ESTIMATOR_BY_MODEL = {
    "Emulator": "Surrogate",
    "Frozen": "Surrogate",
    "Imputer": "ITNetImputer",
    "Monitor": "SensorMonitor",
    "OutputLayer": "RotatedPCA",
    "Reducer": "ITNet",
    "TemporalImputer": "TimeSeriesImputer",
}
ESTIMATORS = [f"itnet.{name}" for name in itnet.__all__ if name[0].isupper()]
PUBLIC_NAMES = [*MEMBERS, *(f"{name}.{member}" for name, members in MEMBERS.items() for member in members)]
FUNCTIONS = [name for name in PUBLIC_NAMES if inspect.isfunction(pkgutil.resolve_name(name))]


def parse_parameters(documented):
    """Return the documented type of each parameter that has a description."""
    entries = NumpyDocString(inspect.getdoc(documented) or "")["Parameters"]
    return {entry.name.lstrip("*"): entry.type for entry in entries if entry.desc}


@pytest.mark.parametrize("module", ["itnet", "itnet.runtime", "itnet.io", "itnet.datasets", "itnet.plot"])
def test_every_public_name_is_in_the_reference(module):
    names = [f"{module}.{name}" for name in importlib.import_module(module).__all__]
    assert not [name for name in names if callable(pkgutil.resolve_name(name)) and name not in MEMBERS]


@pytest.mark.parametrize("name", ESTIMATORS)
def test_every_method_of_an_estimator_is_in_the_reference(name):
    methods = inspect.getmembers(pkgutil.resolve_name(name), inspect.isfunction)
    own_methods = {key for key, method in methods if key[0] != "_" and method.__module__.startswith("itnet")}
    assert own_methods - set(MEMBERS[name]) <= {"export_c", "export_onnx"}  # they raise for most estimators


@pytest.mark.parametrize("name", [*ESTIMATORS, "itnet.io.ReadOptions", *FUNCTIONS])
def test_every_parameter_is_documented_with_its_true_default(name):
    function, (*_, owner, method_name) = pkgutil.resolve_name(name), name.split(".")
    parameters = {key: value for key, value in inspect.signature(function).parameters.items() if key != "self"}
    documented = parse_parameters(function)
    assert inspect.getdoc(function)
    if owner in ESTIMATOR_BY_MODEL:  # the reference's introduction refers to the estimators, and describes threads
        inherited = parse_parameters(getattr(getattr(itnet, ESTIMATOR_BY_MODEL[owner]), method_name, None))
        mentioned = re.findall(r"`(\w+)`", inspect.getdoc(function))
        assert parameters.keys() <= {*inherited, *mentioned, "n_threads", "threads"}
        return
    assert documented.keys() == parameters.keys()
    for key, documented_type in documented.items():
        if "default=" in documented_type:
            assert ast.literal_eval(documented_type.partition("default=")[2]) == parameters[key].default, key


@pytest.mark.parametrize("name", [name for name in PUBLIC_NAMES if ">>>" in (pkgutil.resolve_name(name).__doc__ or "")])
def test_examples_print_what_they_show(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    test = doctest.DocTestParser().get_doctest(pkgutil.resolve_name(name).__doc__, {}, name, None, None)
    assert doctest.DocTestRunner(verbose=False).run(test).failed == 0


def test_every_class_has_an_example():
    names = re.findall(r"autoclass:: ([\w.]+)", REFERENCE)
    assert not [name for name in names if ">>>" not in pkgutil.resolve_name(name).__doc__]
