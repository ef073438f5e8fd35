"""Export of frozen models to C and ONNX. The runtime imports this package only when an export is called."""

import os
from pathlib import Path

from itnet.runtime.export.description import describe_model
from itnet.runtime.frozen import Frozen
from itnet.runtime.modelfile import FilePath, is_model_archive
lazy from itnet.runtime.export import c_source, onnx_models


def export_c(model: Frozen, path: FilePath, prefix: str) -> None:
    description, source_path = describe_model(model), Path(path)
    if source_path.suffix != ".c":
        raise ValueError(f"path={os.fspath(path)!r} must end in .c; the header gets the same name, ending in .h")
    header_path = source_path.with_suffix(".h")
    _check_not_model_file(source_path, header_path)
    c_source.write_files(description, source_path, header_path, prefix)


def export_onnx(model: Frozen, path: FilePath) -> None:
    description = describe_model(model)
    _check_not_model_file(Path(path))
    try:
        write_file = onnx_models.write_file
    except ModuleNotFoundError as error:
        message = "ONNX export needs the onnx package; install it with: pip install 'itnet[onnx]'"
        raise ModuleNotFoundError(message, name=error.name) from error
    write_file(description, path)


def _check_not_model_file(*paths: Path) -> None:
    for path in paths:
        if path.is_file() and is_model_archive(path):
            raise ValueError(f"{path} is an itnet model file, which an export never replaces; choose another name")
