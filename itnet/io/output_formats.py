"""Save a table atomically, in the format given by the path's suffix."""

import io
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import pyarrow.parquet as pq
lazy from xlsxwriter import Workbook
lazy from xlsxwriter.exceptions import FileCreateError

from itnet.io import cells, numbers
from itnet.io.compression import open_compressed
from itnet.io.layout import Row
from itnet.io.paths import attribute_errors_to
from itnet.io.raw_table import PARQUET_SUFFIXES, Dialect, Worksheet
from itnet.runtime.atomic import replace_atomically

MAX_SHEET_ROWS, MAX_SHEET_COLUMNS, MAX_CELL_CHARACTERS = 1_048_576, 16_384, 32_767
_MAX_TITLE_CHARACTERS = 31
_DIRECTORY_PREFIX, _ABANDONED_AGE = "itnet-xlsx-", timedelta(hours=12)
_CELLS_PER_BLOCK = 2_000_000
_SIGNED_NUMBER = rf"(?:{cells.NUMBER['.']}|{cells.NUMBER[',']}){cells.UNIT}?|(?i:[-+](?:inf|nan|1\.#[a-z]+0*))"
_DATE_FORMAT = "yyyy-mm-dd hh:mm:ss"


@dataclass(frozen=True)
class OutputTable:
    """A table to write. Text formats and workbooks use `header_rows`; Parquet uses `names`."""

    names: list[str]
    columns: list[pa.ChunkedArray]
    header_rows: list[Row]
    dialect: Dialect
    decimal: str
    metadata: dict[bytes, bytes] | None = None
    # For a workbook: by column index, the text of the cells that are not of the column's type, and null elsewhere.
    words: dict[int, pa.ChunkedArray] = field(default_factory=dict)
    worksheets: Sequence[Worksheet] = ()


def is_text_format(path: Path) -> bool:
    return path.suffix.lower() not in (*PARQUET_SUFFIXES, ".xlsx", ".npy")


def check_limits(path: Path, names: Sequence[str], columns: Sequence[pa.ChunkedArray], header_rows: list[Row]) -> None:
    """Raise ValueError if the format of `path` cannot hold these cells."""
    suffix = path.suffix.lower()
    for name, column in zip(names, columns):
        if pa.types.is_nested(column.type) and suffix not in (*PARQUET_SUFFIXES, ".npy"):
            raise ValueError(f"{path}: column {name!r} has type {column.type}, which requires .parquet")
    if suffix != ".xlsx":
        return
    n_rows, n_columns = len(header_rows) + len(columns[0]), max([len(columns), *map(len, header_rows)])
    if n_rows > MAX_SHEET_ROWS or n_columns > MAX_SHEET_COLUMNS:
        raise ValueError(
            f"{path}: a sheet holds at most {MAX_SHEET_ROWS:,} x {MAX_SHEET_COLUMNS:,} cells, "
            f"not {n_rows:,} x {n_columns:,}; use .csv or .parquet"
        )
    lengths = {"the header": max((len(cell) for row in header_rows for cell in row), default=0)}
    for name, column in zip(names, columns):
        if numbers.is_text(column):
            lengths[f"column {name!r}"] = pc.max(pc.utf8_length(column)).as_py() or 0
    for location, length in lengths.items():
        if length > MAX_CELL_CHARACTERS:
            raise ValueError(
                f"{path}: {location} has a cell of {length:,} characters, but a sheet's cell holds at most "
                f"{MAX_CELL_CHARACTERS:,}; use .csv or .parquet"
            )


def save_array(path: Path, array: np.ndarray) -> None:
    with attribute_errors_to(path), replace_atomically(path) as temporary, temporary.open("wb") as file:
        np.save(file, array.astype(float) if array.dtype == object else array)


def save_table(path: Path, output: OutputTable) -> None:
    check_limits(path, output.names, output.columns, output.header_rows)
    suffix = path.suffix.lower()
    with attribute_errors_to(path), replace_atomically(path) as temporary:
        if suffix in PARQUET_SUFFIXES:
            _save_parquet(temporary, output)
        elif suffix == ".xlsx":
            _save_workbook(temporary, output)
        else:
            with temporary.open("wb") as file, open_compressed(file, path) as stream:
                _save_text(stream, output)


def _save_parquet(path: Path, output: OutputTable) -> None:
    table = pa.table(output.columns, output.names, metadata=output.metadata)
    labels = [name for name, column in zip(output.names, output.columns, strict=True) if not numbers.is_numeric(column)]
    pq.write_table(table, path, use_dictionary=labels)


def _save_workbook(path: Path, output: OutputTable) -> None:
    settings = {
        "constant_memory": True,
        "use_zip64": len(output.columns[0]) * len(output.columns) > 20_000_000,
        "nan_inf_to_errors": True,
        "remove_timezone": True,
    }
    # The writer does not delete its temporary files when it fails.
    _remove_abandoned_directories()
    with TemporaryDirectory(prefix=_DIRECTORY_PREFIX, ignore_cleanup_errors=True) as temporary_directory:
        workbook = Workbook(path, settings | {"tmpdir": temporary_directory})
        patterns = {datetime: _DATE_FORMAT, date: "yyyy-mm-dd", time: "hh:mm:ss", timedelta: "[h]:mm:ss"}
        formats = {kind: workbook.add_format({"num_format": pattern}) for kind, pattern in patterns.items()}
        subsecond_format = workbook.add_format({"num_format": f"{_DATE_FORMAT}.000"})
        for sheet in output.worksheets or [Worksheet("Sheet1")]:
            worksheet = workbook.add_worksheet(sheet.title[:_MAX_TITLE_CHARACTERS])
            if sheet.rows is None:
                worksheet.set_column(0, 0, 23)
                worksheet.activate()
            elif not sheet.is_visible:
                worksheet.hide()
            for row_index, row in enumerate(_iterate_workbook_rows(output) if sheet.rows is None else sheet.rows):
                for index, value in enumerate(row):
                    if type(value) is float:
                        if value == value:
                            worksheet.write_number(row_index, index, value)
                    # write() would interpret some text as a formula or a link. Sheets have no dates before 1900.
                    elif isinstance(value, str) or getattr(value, "year", 1901) <= 1900:
                        if value:
                            worksheet.write_string(row_index, index, str(value))
                    elif value is not None:
                        kind = datetime if isinstance(value, datetime) else type(value)
                        is_subsecond = kind is datetime and value.microsecond
                        worksheet.write(
                            row_index, index, value, subsecond_format if is_subsecond else formats.get(kind)
                        )
        try:
            workbook.close()
        except FileCreateError as error:
            raise error.args[0] from None


def _remove_abandoned_directories() -> None:
    """Delete the scratch directories of workbook writers that were killed."""
    for directory in Path(gettempdir()).glob(f"{_DIRECTORY_PREFIX}*"):
        with suppress(OSError):
            if datetime.now() - datetime.fromtimestamp(directory.lstat().st_mtime) > _ABANDONED_AGE:
                shutil.rmtree(directory)


def _iterate_workbook_rows(output: OutputTable) -> Iterator[Sequence[Any]]:
    yield from output.header_rows
    columns = list(map(_convert_for_workbook, output.columns))
    for block in _iterate_blocks([*columns, *output.words.values()]):
        lists = [column.to_pylist() for column in block]
        for index, words in zip(output.words, lists[len(columns) :], strict=True):
            lists[index] = [word or value for word, value in zip(words, lists[index], strict=True)]
        yield from zip(*lists[: len(columns)], strict=True)


def _convert_for_workbook(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if column.type == pa.float32():
        # A direct cast to float64 would display spurious digits.
        return column.cast(pa.string()).cast(pa.float64())
    if pa.types.is_integer(column.type) and np.any(np.abs(numbers.parse_numbers(column, ".").values) >= 1e15):
        return column.cast(pa.string())  # a sheet's numbers have 15 digits
    return column


def _iterate_blocks(columns: list[pa.ChunkedArray]) -> Iterator[list[pa.ChunkedArray]]:
    step = max(1, _CELLS_PER_BLOCK // len(columns))
    for start in range(0, len(columns[0]), step):
        yield [column[start : start + step] for column in columns]


def _save_text(stream: IO[bytes], output: OutputTable) -> None:
    dialect, separator = output.dialect, output.dialect.separator
    with io.TextIOWrapper(stream, dialect.encoding, newline="") as file:  # type: ignore[type-var]
        file.write(dialect.prefix)
        for row in output.header_rows:
            text = _escape_cells(pa.chunked_array([row], pa.string()), separator).to_pylist()
            is_declaration = bool(row) and row[0].lower().startswith("sep=")
            file.write((f"sep={separator}" if is_declaration else separator.join(text)) + dialect.newline)
        for block in _iterate_blocks(output.columns):
            texts = [_format_column(column, output.decimal, separator) for column in block]
            file.write(_join_cells(pc.binary_join_element_wise(*texts, separator), dialect.newline).as_py())
            file.write(dialect.newline)


def _format_column(column: pa.ChunkedArray, decimal: str, separator: str) -> pa.ChunkedArray:
    if numbers.is_numeric(column):
        text = numbers.format_numbers(column, decimal)
    else:
        text = column.cast(pa.string()).fill_null("")
        if pa.types.is_timestamp(column.type):
            text = pc.replace_substring_regex(text, r"\.0+($|[-+Z])", r"\1")
    # One scan of the bytes skips most columns: digits, and numbers with exponents, need no quoting or escaping.
    joined = _join_cells(text, "").as_buffer().to_pybytes()
    plain_bytes = b"0123456789.,-: ".replace(separator.encode(), b"")
    special_bytes = joined.translate(None, plain_bytes)
    if special_bytes and separator not in "eE+" and not special_bytes.translate(None, b"eE+"):
        with suppress(pa.ArrowInvalid):
            numbers.nullify_empty(text).cast(pa.float64())
            special_bytes = b""
    return _escape_cells(text, separator) if special_bytes or separator == " " else text


def _join_cells(text: pa.ChunkedArray, separator: str) -> pa.Scalar:
    return pc.binary_join(pa.ListArray.from_arrays([0, len(text)], text.combine_chunks()), separator)[0]


def _escape_cells(text: pa.ChunkedArray, separator: str) -> pa.ChunkedArray:
    """Quote cells where necessary, and prefix formula-like text with an apostrophe."""
    is_formula = numbers.match_pattern(text, f"(?s){cells.FORMULA}.*")
    if is_formula.any():
        is_formula = is_formula.copy()
        is_formula[is_formula] = ~numbers.match_pattern(
            numbers.normalize_column(text.filter(is_formula)), _SIGNED_NUMBER
        )
        text = pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)
    needs_quotes = pc.match_substring_regex(text, f'["\\r\\n]|\\Q{separator}\\E' + "|^$" * (separator == " "))
    if not pc.any(needs_quotes).as_py():
        return text
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(needs_quotes, quoted, text)
