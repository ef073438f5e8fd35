"""Imports run one way: cli, plot, demo -> estimators -> training -> runtime -> itcore, and cli -> io -> runtime."""

import ast
import importlib.util
import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# The project packages that each package may import, beside itself.
ALLOWED_IMPORTS = {
    "itcore": [],
    "itnet.runtime": ["itcore"],
    "itnet.io": ["itcore", "itnet.runtime"],
    "itnet.training": ["itcore", "itnet.runtime"],
    "itnet.estimators": ["itcore", "itnet.runtime", "itnet.training"],
}
NUMPY_ONLY_PACKAGES = ["itcore", "itnet.runtime"]
EXPORT_PACKAGE = ROOT / "itnet/runtime/export"
CYTHON_MODULES = {"cython", "cpython", "libc"}
CYTHON_IMPORT = re.compile(r"^ *(?:lazy )?(?:from ([\w.]+) c?import |c?import ([\w.]+))", re.M)


def parse_imports(source, suffix, package):
    """Yield the absolute name of everything imported, including lazy, relative and function-level imports."""
    if suffix != ".py":
        for from_module, module in CYTHON_IMPORT.findall(source):
            yield importlib.util.resolve_name(from_module or module, package)
        return
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def is_allowed(module, package, importer=None):
    top_level = module.partition(".")[0]
    if module == "itnet":  # `itnet.load` looks up estimators by their public names
        return package == "itnet.estimators"
    if top_level in ("itnet", "itcore"):
        return any(f"{module}.".startswith(f"{allowed}.") for allowed in [package, *ALLOWED_IMPORTS[package]])
    if top_level == "narwhals":  # imported lazily, for data frames only; test_embedding.py verifies that
        return package != "itcore"
    if top_level in ("jinja2", "onnx") and importer == EXPORT_PACKAGE:  # imported only when an export is called
        return True
    return package not in NUMPY_ONLY_PACKAGES or top_level in {"numpy", *CYTHON_MODULES, *sys.stdlib_module_names}


@pytest.mark.parametrize("package", ALLOWED_IMPORTS)
def test_imports_run_one_way(package):
    paths = [path for path in (ROOT / package.replace(".", "/")).rglob("*") if path.suffix in (".py", ".pyx", ".pxd")]
    assert paths
    violations = [
        f"{path} imports {module}"
        for path in paths
        for module in parse_imports(path.read_text("utf-8"), path.suffix, ".".join(path.parent.relative_to(ROOT).parts))
        if not is_allowed(module, package, path.parent)
    ]
    assert not violations


@pytest.mark.parametrize(
    ("package", "suffix", "source"),
    [
        ("itnet.io", ".py", "lazy from itnet.training import loop"),
        ("itnet.io", ".py", "from ..cli import console"),
        ("itnet.io", ".py", "from itnet import ITNet"),
        ("itnet.runtime", ".py", "lazy import pandas"),
        ("itnet.training", ".py", "def read_rows():\n    import itnet.io"),
        ("itcore", ".pyx", "from itnet.runtime import Frozen"),
        ("itcore", ".pxd", "cimport scipy.linalg.cython_blas"),
    ],
)
def test_a_forbidden_import_is_detected(package, suffix, source):
    (module,) = parse_imports(source, suffix, package)
    assert not is_allowed(module, package)
