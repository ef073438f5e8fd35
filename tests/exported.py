"""Run exported models: C through a compiler and ctypes, and ONNX through the reference evaluator."""

import ctypes
import os
import shlex
import subprocess

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

C_FLAGS = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Werror", "-O1"]


def run_compiler(*arguments):
    subprocess.run([*shlex.split(os.environ.get("CC", "cc")), *C_FLAGS, *arguments, "-lm"], check=True)


def compile_model(model, directory):
    model.export_c(directory / "model.c")
    run_compiler("-shared", "-fPIC", "-o", directory / "model.so", directory / "model.c")
    return ctypes.CDLL(directory / "model.so")


def call_per_row(function, X, n_outputs):
    """Return the outputs and the status of each row."""
    X, outputs = np.ascontiguousarray(X, float), np.zeros((len(X), n_outputs))
    function.argtypes = [np.ctypeslib.ndpointer(float, 1, flags="C")] * 2
    return outputs, np.array([function(row, output) for row, output in zip(X, outputs)])


def run_onnx(model, directory, X):
    model.export_onnx(directory / "model.onnx")
    proto = onnx.load(directory / "model.onnx")
    onnx.checker.check_model(proto, full_check=True)
    assert [opset.domain for opset in proto.opset_import] == [""]
    with np.errstate(invalid="ignore", over="ignore"):  # for rows with invalid values
        return ReferenceEvaluator(proto).run(None, {"inputs": np.asarray(X, float)})


def assert_close(actual, expected, tolerance=1e-4):
    """Compare in units of each column's standard deviation. NaN must be in the same cells."""
    scale = np.ma.masked_invalid(expected).std(axis=0).filled(0)
    scale = np.where(scale > 1e-9, scale, 1)
    np.testing.assert_allclose(actual / scale, expected / scale, rtol=0, atol=tolerance)
