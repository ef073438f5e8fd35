"""Open files that may be compressed, and decode their text."""

import codecs
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any
lazy import bz2
lazy import gzip
lazy import lzma
lazy import zipfile
lazy import zlib
lazy from compression import zstd

from itnet.io.messages import format_list

# Tables compress about 3 to 30 times. A file that expands beyond both limits is refused before it exhausts memory.
MAX_EXPANSION_RATIO = 200
MAX_UNCHECKED_BYTES = 256 << 20

_CODECS: dict[str, Callable[[IO[bytes], str], Any]] = {
    ".gz": lambda file, mode: gzip.GzipFile("", mode, 6, file),
    ".bz2": lambda file, mode: bz2.BZ2File(file, mode[0]),  # type: ignore[call-overload]
    ".xz": lambda file, mode: lzma.LZMAFile(file, mode),  # noqa: SIM115
    ".zst": lambda file, mode: zstd.ZstdFile(file, mode[0]),  # type: ignore[call-overload]
}


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in (*_CODECS, ".zip")


def get_format_suffix(path: Path) -> str:
    """Return the suffix that gives the table's format: ".csv" for "plant.csv.gz"."""
    return (Path(path.stem) if is_compressed(path) else path).suffix.lower()


def check_expansion(size: int, compressed_size: int) -> None:
    if size > max(MAX_UNCHECKED_BYTES, MAX_EXPANSION_RATIO * compressed_size):
        raise ValueError(f"the file expands to over {MAX_EXPANSION_RATIO} times its size; decompress it first")


@contextmanager
def open_decompressed(file: IO[bytes], path: Path) -> Iterator[tuple[IO[bytes], str]]:
    """Yield the contents of `file`, which was opened from `path`, and their format's suffix."""
    if not is_compressed(path):
        yield file, path.suffix.lower()
        return
    try:
        if (suffix := path.suffix.lower()) in _CODECS:
            with _CODECS[suffix](file, "rb") as contents:
                yield contents, get_format_suffix(path)
            return
        with zipfile.ZipFile(file) as archive:
            # macOS adds hidden files to the archives that it makes.
            names = [name for name in archive.namelist() if name.rpartition("/")[2][:1] not in ("", ".")]
            if len(names) != 1:
                raise ValueError(f"the archive holds {len(names)} files ({format_list(names)}); extract one table")
            with archive.open(names[0]) as contents:
                yield contents, Path(names[0]).suffix.lower()
    except (EOFError, OSError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise ValueError(f"not a readable {path.suffix} file ({error})") from None


@contextmanager
def open_compressed(file: IO[bytes], path: Path) -> Iterator[IO[bytes]]:
    """Yield a stream that writes to `file` with the compression that the suffix of `path` names."""
    if (suffix := path.suffix.lower()) in _CODECS:
        with _CODECS[suffix](file, "wb") as stream:
            yield stream
    elif suffix == ".zip":
        name = path.stem if get_format_suffix(path) else f"{path.stem}.csv"
        with (
            zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive,
            archive.open(name, "w", force_zip64=True) as stream,
        ):
            yield stream
    else:
        yield file


def decode_chunks(chunks: Iterable[bytes], encoding: str | None, errors: str = "strict") -> tuple[Iterator[str], str]:
    """Return the text of `chunks` and its encoding: by default, the Unicode encoding that its first bytes announce."""
    chunks = iter(chunks)
    first_chunk = next(chunks, b"")
    encoding = encoding or json.detect_encoding(first_chunk)
    return codecs.iterdecode(chain([first_chunk], chunks), encoding, errors), encoding
