"""The model file: models round-trip, and corrupt files raise an error that names the file."""

import io
import json
import os
import pickle
import random
import zipfile

import numpy as np
import pytest
from models import KINDS, compute_output, encode_npy, fit_model, read_members, write_members
from numpy.testing import assert_array_equal

import itnet
from itnet.runtime import ModelFileError, modelfile


@pytest.fixture
def path(tmp_path):
    return tmp_path / "plant.itnet"


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_round_trips(kind, path):
    fit_model(kind).save(path)
    assert itnet.load(path).get_params() == fit_model(kind).get_params()
    for model in (itnet.load(path), itnet.runtime.load(path)):
        assert_array_equal(compute_output(kind, model), compute_output(kind, fit_model(kind)))


def test_the_file_does_not_grow_with_the_rows(path):
    sizes = []
    for rows in (5000, 50_000):
        itnet.ITNet(3, 5, tol=0.1).fit(itnet.datasets.air_heater(rows)[:, ::5]).save(path)
        sizes.append(path.stat().st_size)
    assert sizes[1] < 1.5 * sizes[0]


def test_truncated_and_foreign_files_are_rejected_by_name(path):
    fit_model("ITNet").save(path)
    original = path.read_bytes()
    np.savez(other := io.BytesIO(), a=np.ones(3))
    for data in (b"", original[:100], original[:-1], b"a,b\n1,2\n", pickle.dumps(fit_model("ITNet")), other.getvalue()):
        path.write_bytes(data)
        with pytest.raises(ModelFileError, match=r"plant\.itnet"):
            itnet.load(path)


def test_future_formats_oversized_arrays_and_compression_are_rejected(path):
    fit_model("ITNet").save(path)
    contents = read_members(path)
    future_document = json.loads(contents[modelfile.DOCUMENT]) | {"format": modelfile.FORMAT + 1}
    np.lib.format.write_array_header_1_0(
        huge := io.BytesIO(), {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
    )
    for change, compression, message in [
        ({modelfile.DOCUMENT: json.dumps(future_document)}, zipfile.ZIP_STORED, "format"),
        ({"0.npy": huge.getvalue()}, zipfile.ZIP_STORED, "claims"),
        ({}, zipfile.ZIP_DEFLATED, "compressed"),
    ]:
        write_members(path, contents | change, compression)
        with pytest.raises(ModelFileError, match=message):
            itnet.runtime.load(path)


def test_a_replaced_member_is_rejected(path):
    fit_model("ITNet").save(path)
    contents = read_members(path)
    write_members(
        path, contents | {"0.npy": encode_npy(2 * np.load(io.BytesIO(contents["0.npy"])))}, update_checksum=False
    )
    with pytest.raises(ModelFileError, match="checksum"):
        itnet.load(path)


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", lambda *_, **__: (_ for _ in ()).throw(OSError("disk full")))
    with pytest.raises(OSError, match="disk full"):
        fit_model("ITNet").save(path)
    assert (path.read_text(), list(path.parent.iterdir())) == ("old", [path])


@pytest.mark.parametrize("kind", KINDS)
def test_a_changed_byte_never_changes_an_output(kind, path):
    fit_model(kind).save(path)
    original, expected, rng = path.read_bytes(), compute_output(kind, fit_model(kind)), random.Random(0)
    for _ in range(30):
        data = bytearray(original)
        data[rng.randrange(len(data))] ^= rng.randrange(1, 256)
        path.write_bytes(data)
        try:
            model = itnet.load(path)
        except ModelFileError:
            continue
        assert_array_equal(compute_output(kind, model), expected)
