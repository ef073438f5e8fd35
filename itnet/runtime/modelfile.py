"""The model file: an uncompressed .npz of plain arrays, and one JSON document that refers to them."""

import dataclasses
import importlib
import io
import json
import math
import os
import typing
from typing import Any
lazy import hashlib
lazy import zipfile

import numpy as np

from itnet.runtime.frozen import Frozen
lazy from itnet.runtime.atomic import replace_atomically
lazy from itnet.runtime.migration import migrate_object

FORMAT = 2
DOCUMENT, CHECKSUM = "itnet.json", "checksum"
type FilePath = str | os.PathLike[str]


class ModelFileError(ValueError):
    """The file is not a whole itnet model."""


def write_model(path: FilePath, model: Frozen, **extras: Any) -> None:
    """Save `model` atomically, with extras made of the same types of values, lists and dicts."""
    arrays: list[np.ndarray] = []
    document = {"format": FORMAT, "model": _encode_value(model, arrays), "extras": _encode_value(extras, arrays)}
    contents = {DOCUMENT: json.dumps(document).encode()}
    for index, array in enumerate(arrays):
        np.lib.format.write_array(stream := io.BytesIO(), np.asarray(array, order="C"), (1, 0), allow_pickle=False)
        contents[f"{index}.npy"] = stream.getvalue()
    with replace_atomically(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        for name, data in (contents | {CHECKSUM: compute_checksum(contents)}).items():
            archive.writestr(zipfile.ZipInfo(name), data)


def compute_checksum(contents: dict[str, bytes]) -> bytes:
    """Hash all members together: the archive's own checksums would not detect a replaced member."""
    parts = (hashlib.sha256(data).digest() + name.encode() for name, data in sorted(contents.items()))
    return hashlib.sha256(b"".join(parts)).hexdigest().encode()


def read_model(path: FilePath) -> tuple[Any, dict[str, Any]]:
    """Return the model and the extras that `write_model` saved."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                members = archive.infolist()
                # Stored members that fit in the file cannot claim more memory than it has bytes.
                claimed_size = sum(max(member.file_size, member.compress_size) for member in members)
                if claimed_size > os.fstat(file.fileno()).st_size or any(member.compress_type for member in members):
                    raise ValueError("its members are compressed, or claim more bytes than it has")
                contents = {member.filename: archive.read(member) for member in members}
            document = json.loads(contents[DOCUMENT])
            if (version := document["format"]) not in range(1, FORMAT + 1):
                raise ValueError(f"it has format {version!r}, and this itnet reads formats 1 to {FORMAT}")
            if contents.pop(CHECKSUM) != compute_checksum(contents):
                raise ValueError("its members do not match their checksum")
            _import_classes(document["model"]["kind"] if version == FORMAT else None)
            model, extras = _decode_value([document["model"], document["extras"]], contents, version)
            if not (isinstance(model, Frozen) and isinstance(extras, dict)):
                raise ValueError("it holds no model")
        except MemoryError:
            raise
        except Exception as error:  # damage can surface as almost any error in zipfile, json or NumPy
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ModelFileError(f"{os.fspath(path)} is not a whole itnet model file: {cause}") from error
    return model, extras


def _import_classes(kind: str | None) -> None:
    """Register the stored classes: those that a public class `kind` can hold, and otherwise all of them."""
    package = importlib.import_module(__package__)
    for name in [kind] if kind and kind in package.__all__ else package.__all__:
        getattr(package, name)


def is_model_archive(path: FilePath) -> bool:
    """Return whether `path` is an archive with a model's document, without validating it."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return DOCUMENT in archive.namelist()


def load(path: FilePath) -> Any:
    """Return the frozen model in a file that an estimator saved. Raise ModelFileError for a damaged or foreign file.

    Parameters
    ----------
    path : str or path
        A model file of this or an earlier version.

    Returns
    -------
    Frozen
        The estimator's `model_`.
    """
    return read_model(path)[0]


def _encode_value(value: Any, arrays: list[np.ndarray]) -> Any:
    match value:
        case np.ndarray():
            arrays.append(value)
            return {"array": f"{len(arrays) - 1}.npy"}
        case Frozen():
            return {"kind": type(value).__name__, "fields": _encode_value(value.get_fields(), arrays)}
        case dict():
            return {"dict": _encode_value(tuple(value.items()), arrays)}
        case tuple():
            return [_encode_value(item, arrays) for item in value]
        case list():
            return {"list": _encode_value(tuple(value), arrays)}
    return value.item() if isinstance(value, np.generic) else value


def _decode_value(value: Any, contents: dict[str, bytes], version: int) -> Any:
    match value:
        case list():
            return tuple(_decode_value(item, contents, version) for item in value)
        case {"array": name}:
            return _decode_array(contents.pop(name))  # once each, so that references cannot multiply memory
        case {"list": items}:
            return list(_decode_value(items, contents, version))
        case {"dict": pairs}:
            return dict(_decode_value(pairs, contents, version))
        case {"kind": name, "fields": fields}:
            fields = _decode_value(fields, contents, version)
            class_name, fields = migrate_object(name, fields) if version == 1 else (str(name), fields)
            return fields if class_name is None else _create_frozen(class_name, fields)
        case dict():
            raise ValueError("an entry has an unknown type")
    return value


def _decode_array(data: bytes) -> np.ndarray:
    stream = io.BytesIO(data)
    np.lib.format.read_magic(stream)
    shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
    has_claimed_size = math.prod(shape) * dtype.itemsize == len(data) - stream.tell()
    if fortran_order or dtype.char not in "?bBhHiIlLqQfdMm" or not has_claimed_size:
        raise ValueError(f"an array claims to be {dtype} {shape}, and is not")
    return np.frombuffer(data, dtype, offset=stream.tell()).reshape(shape).astype(dtype.newbyteorder("="))


def _create_frozen(class_name: str, fields: dict[str, Any]) -> Frozen:
    """A field that the file lacks takes its default, so a field added with a default needs no migration."""
    frozen_class = Frozen.classes[class_name]
    for field in dataclasses.fields(frozen_class):
        if field.name in fields and not _has_type(fields[field.name], field.type):
            raise ValueError(f"{class_name}.{field.name} has the wrong type")
    return frozen_class(**fields)


def _has_type(value: Any, hint: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Union:
        return any(_has_type(value, option) for option in arguments)
    if origin is tuple:
        return isinstance(value, tuple) and all(_has_type(item, arguments[0]) for item in value)
    return isinstance(value, int | float if hint is float else origin or hint)
