"""The cells of a file, uninterpreted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from itnet.io.layout import Row

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
PARQUET_SUFFIXES = (".parquet", ".pq")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
MAX_COLUMNS = 100_000

# Receives the bytes read so far and the file's size.
type ProgressCallback = Callable[[int, int], Any]


@dataclass(frozen=True)
class Dialect:
    """The syntax of a text file, which its cleaned copy reuses."""

    separator: str = ","
    newline: str = "\n"
    encoding: str = "utf-8"
    prefix: str = ""


@dataclass(frozen=True)
class Worksheet:
    """A sheet of the source workbook. `rows` is None for the sheet that holds the table."""

    title: str
    is_visible: bool = True
    rows: Sequence[Sequence[Any]] | None = None


@dataclass(frozen=True)
class RawTable:
    """A table's cells: text from text files and workbooks, typed from Parquet and NumPy files."""

    names: list[str]
    columns: list[pa.ChunkedArray]
    # The rows above the data, and the index of the header among them.
    header_rows: list[Row]
    header_index: int | None
    dialect: Dialect | None = None
    # A Parquet source's column types, and its metadata, which describes a pandas index.
    schema: pa.Schema | None = None
    worksheets: Sequence[Worksheet] = ()
    notes: list[str] = field(default_factory=list)

    @property
    def n_rows(self) -> int:
        return len(self.columns[0])

    @property
    def is_array(self) -> bool:
        """Whether the source is a NumPy array, every column of which is a sensor."""
        return self.header_index is None and self.dialect is None and not self.worksheets
