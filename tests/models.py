"""One small fitted model of each kind, with input rows for it, and access to the members of a model file."""

import functools
import io
import zipfile

import numpy as np
from reference import add_missing_values

import itnet
from itnet.runtime import modelfile

ROWS = itnet.datasets.air_heater(300)[:, ::5]
INCOMPLETE_ROWS = add_missing_values(ROWS, 0.1)
KINDS = {  # parameters, the runtime's method, and its input
    "ITNet": ({"n_components": 3, "n_hidden": 8}, "transform", INCOMPLETE_ROWS),
    "MaskedPCA": ({}, "impute", INCOMPLETE_ROWS),
    "ITNetImputer": ({"n_components": 3, "n_hidden": 8}, "transform", INCOMPLETE_ROWS),
    "SensorMonitor": ({"n_components": 3, "n_hidden": 8}, "check", INCOMPLETE_ROWS),
    "RotatedPCA": ({"n_components": 3}, "transform", ROWS),
    "Surrogate": ({"n_hidden": (6,), "max_iter": 3}, "predict", ROWS[:, :3]),
}


@functools.cache
def fit_model(kind):
    parameters, _, rows = KINDS[kind]
    return getattr(itnet, kind)(**parameters).fit(rows, ROWS if kind == "Surrogate" else None)


def compute_output(kind, model, repeats=1):
    _, method, rows = KINDS[kind]
    result = getattr(model, method)(np.tile(rows, (repeats, 1)))
    return getattr(result, "rectified", result)


def read_members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_members(path, contents, compression=zipfile.ZIP_STORED, update_checksum=True):
    parts = {name: data.encode() if isinstance(data, str) else data for name, data in contents.items()}
    del parts[modelfile.CHECKSUM]
    contents = parts | {
        modelfile.CHECKSUM: modelfile.compute_checksum(parts) if update_checksum else contents[modelfile.CHECKSUM]
    }
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in contents.items():
            archive.writestr(name, data)


def encode_npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()
