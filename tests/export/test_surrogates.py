"""Exported surrogates predict what the library does."""

import ctypes
import dataclasses
import functools
import itertools
import json

import numpy as np
import onnx
import pandas as pd
import pytest
from exported import assert_close, call_per_row, compile_model, run_onnx

from itnet import Surrogate
from itnet.runtime import Emulator, OutputLayer
from itnet.runtime.surrogate.emulator import KernelExpansion
from itnet.runtime.surrogate.inputs import InputEncoding
from itnet.runtime.surrogate.transform import DataTransform
from itnet.runtime.table import Columns

CATEGORIES = ((), ("brass", "steel", "*/"), (), ())
ARCHITECTURES = {
    "nets and processes": {},
    "sigmoid net": {"silu": False, "sigmoid_output": True, "expansions": ()},
    "processes only": {"n_nets": 0},
    "one linear layer": {"sizes": (6, 3), "expansions": ()},
    "mean only": {"n_nets": 0, "expansions": ()},
}


def create_random_emulator(rng, sizes=(6, 11, 8, 3), n_nets=2, **changes):
    """Its inputs are numeric, categorical, logarithmic and constant, and its outputs have every transform."""
    n_outputs, kinds = 12, np.arange(12) % 4
    components, rotation = (np.linalg.qr(rng.normal(size=(size, 3)))[0].T for size in (n_outputs, 3))
    layer = OutputLayer(
        Columns(n_outputs), rng.random(n_outputs) / 4, components, np.ones(3), 0.0, rotation, np.ones(3), np.zeros(3)
    )
    transform = DataTransform(
        centre=rng.random(6),
        inverse_scale=np.array([1, 1, 1, 1, 0.5, 0]),
        is_logarithmic=kinds == 1,
        sqrt_output_weight=1 + rng.random(n_outputs),
        layer=layer,
        encoding=InputEncoding(CATEGORIES, np.array([0, 0, 0.1, 0])),
        is_square_root=kinds == 2,
        is_non_negative=kinds > 0,
    )
    points = rng.normal(size=(40, 6))
    expansions = (
        KernelExpansion(0, True, rng.random(6), points, rng.normal(size=(40, 2))),
        KernelExpansion(1, False, rng.random(6), points, rng.normal(size=(40, 2))),
        KernelExpansion(2, False, rng.random(6), points[:7], rng.normal(size=(7, 1))),
    )
    nets = 0.4 * rng.normal(size=(n_nets, sum((a + 1) * b for a, b in itertools.pairwise(sizes))))
    model = Emulator(
        Columns(4), np.zeros(4), np.full(4, 2.0), transform, sizes, True, False, nets, expansions, False, False
    )
    return dataclasses.replace(model, **changes)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_predictions_match_the_library(architecture, tmp_path):
    rng = np.random.default_rng(0)
    model = create_random_emulator(rng, **ARCHITECTURES[architecture])
    X = np.column_stack([rng.normal(size=60), np.arange(60) % 3, rng.normal(0, 5, 60), rng.normal(size=60)])
    X[0, 0] = 30  # far from every point
    expected = model.predict(model.data_transform.input_encoding.decode(X))
    invalid_rows = [[np.nan, 0, 1, 1], [0, 3, 1, 1], [0, 0.5, 1, 1], [0, np.nan, 1, 1], [0, 0, np.inf, 1]]
    invalid_rows += [[0, 0, 1, np.nan], [1e300, 0, 1, 1]]
    X, expected = np.vstack([X, invalid_rows]), np.vstack([expected, np.full((len(invalid_rows), 12), np.nan)])

    outputs, statuses = call_per_row(compile_model(model, tmp_path).model_predict, X, 12)
    assert statuses.tolist() == [0] * 60 + [1] * len(invalid_rows)
    np.testing.assert_allclose(outputs, expected, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(run_onnx(model, tmp_path, X)[0], expected, rtol=1e-6, atol=1e-6)


NAMES = ["a */ b /* c", "what??/", 'say "x" \\', "line\nbreak\r\t%s {{ 1 }}", "温度 °C\x017", "é" * 3000]


@functools.cache
def fit_named_surrogate():
    X = pd.DataFrame(np.random.default_rng(0).uniform(1, 2, (30, len(NAMES))), columns=NAMES)
    X[NAMES[1]] = pd.Series(NAMES[:3] * 10, dtype="category")
    y = np.exp(3 * X[NAMES[0]]) * X[NAMES[2]] * (1 + X[NAMES[1]].cat.codes)
    return Surrogate(log=True, max_iter=2).fit(X, y.rename("*/ flow")), X


def test_a_fitted_surrogate_keeps_its_predictions_and_names_in_c(tmp_path):
    surrogate, X = fit_named_surrogate()
    library = compile_model(surrogate, tmp_path)
    assert [name.decode() for name in (ctypes.c_char_p * len(NAMES)).in_dll(library, "model_input_names")] == NAMES
    assert ctypes.c_char_p.in_dll(library, "model_output_names").value == b"*/ flow"
    categories = (ctypes.POINTER(ctypes.c_char_p) * len(NAMES)).in_dll(library, "model_input_categories")
    assert [bool(pointer) for pointer in categories] == [name == NAMES[1] for name in NAMES]
    assert categories[1][3] is None
    labels = [label.decode() for label in categories[1][:3]]
    assert ctypes.c_double.in_dll(library, "model_input_max").value == X[NAMES[0]].max()
    codes = X.assign(**{NAMES[1]: [labels.index(label) for label in X[NAMES[1]]]})
    assert_close(call_per_row(library.model_predict, codes, 1)[0], surrogate.predict(X)[:, None])
    assert (tmp_path / "model.c").read_bytes().isascii()


def test_a_fitted_surrogate_keeps_its_predictions_and_names_in_onnx(tmp_path):
    surrogate, X = fit_named_surrogate()
    surrogate.export_onnx(tmp_path / "named.onnx")
    proto = onnx.load(tmp_path / "named.onnx")
    metadata = {entry.key: json.loads(entry.value) for entry in proto.metadata_props}
    assert (metadata["input_names"], metadata["output_names"]) == (NAMES, ["*/ flow"])
    assert proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    codes = X.assign(**{NAMES[1]: [metadata["input_categories"][1].index(label) for label in X[NAMES[1]]]})
    assert_close(run_onnx(surrogate, tmp_path, codes)[0], surrogate.predict(X)[:, None])
