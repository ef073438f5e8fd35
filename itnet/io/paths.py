"""Validate output paths, and name them in errors."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


def check_outputs(inputs: Iterable[Path | None], outputs: Iterable[Path | None]) -> None:
    """Raise ValueError if an output is an input, a duplicate or a directory, or has no parent directory."""
    sources = [path for path in inputs if path]
    checked_outputs: list[Path] = []
    for path in filter(None, outputs):
        if any(_is_same_file(path, source) for source in sources):
            raise ValueError(f"{path} is an input, and inputs are never overwritten; choose another name")
        if any(source.is_dir() and path.resolve().is_relative_to(source.resolve()) for source in sources):
            raise ValueError(f"{path} is inside an input directory, and would become part of that table")
        if any(_is_same_file(path, other) for other in checked_outputs):
            raise ValueError(f"{path} is named for two outputs")
        if path.is_dir():
            raise ValueError(f"{path} is a directory; expected a file path")
        if not Path(os.path.realpath(path)).parent.is_dir():
            raise ValueError(f"cannot write {path}: its directory does not exist")
        checked_outputs.append(path)


@contextmanager
def attribute_errors_to(path: Path) -> Iterator[None]:
    """Re-raise an OSError with `path` as its filename instead of the temporary file's."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, os.strerror(error.errno) if error.errno else str(error), path) from error


def _is_same_file(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return first.samefile(second)
    return os.path.realpath(first) == os.path.realpath(second)
