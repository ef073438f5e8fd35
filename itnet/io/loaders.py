"""Load a file's cells, with one loader per format."""

import io
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any
lazy import zipfile

import numpy as np
import pyarrow as pa
lazy import pyarrow.dataset as ds
lazy import pyarrow.parquet as pq
lazy from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from itnet.io.cells import classify_cell
from itnet.io.compression import check_expansion, decode_chunks, is_compressed, open_decompressed
from itnet.io.delimited import load_delimited
from itnet.io.layout import MAX_PREAMBLE_ROWS, VALUE_KINDS, Row, find_layout, make_column_names
from itnet.io.messages import format_list
from itnet.io.options import ReadOptions
from itnet.io.raw_table import (
    JSON_LINES_SUFFIXES,
    MAX_COLUMNS,
    PARQUET_SUFFIXES,
    WORKBOOK_SUFFIXES,
    ProgressCallback,
    RawTable,
    Worksheet,
)
from itnet.io.repeated_headers import follow_repeated_headers

_CHUNK_BYTES = 4 << 20
# Keys that few of the JSON objects have would make a table of mostly empty cells.
_MAX_CELLS_PER_CHARACTER = 20


def load_raw_table(path: Path, options: ReadOptions, on_progress: ProgressCallback | None = None) -> RawTable:
    if path.is_dir():
        _check_options_apply(options, ".parquet")
        return _load_parquet_directory(path)
    with path.open("rb") as file, open_decompressed(file, path) as (contents, suffix):
        _check_options_apply(options, suffix)
        chunks = _read_chunks(contents, file, on_progress)
        if suffix not in (*PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES, ".npy"):
            return _load_text(chunks, suffix, options)
        source = io.BytesIO(b"".join(chunks)) if is_compressed(path) else file
        if suffix in WORKBOOK_SUFFIXES:
            return follow_repeated_headers(_load_workbook(source, options))
        return _load_npy(source) if suffix == ".npy" else _convert_arrow_table(pq.ParquetFile(source).read())


def _check_options_apply(options: ReadOptions, suffix: str) -> None:
    """Raise ValueError for an option that this format would ignore."""
    inapplicable = [] if suffix in WORKBOOK_SUFFIXES else ["sheet"]
    if suffix in (*WORKBOOK_SUFFIXES, *PARQUET_SUFFIXES, *JSON_LINES_SUFFIXES, ".npy"):
        inapplicable += ["separator"] if suffix in JSON_LINES_SUFFIXES else ["separator", "encoding"]
        inapplicable += ["header"] * (suffix not in WORKBOOK_SUFFIXES and options.header != (suffix != ".npy"))
    # `surrogate fit` passes the same options for two files, which may differ in format.
    for name in [] if options.is_simulation else inapplicable:
        if getattr(options, name) is not None:
            raise ValueError(f"--{name} does not apply to a {suffix or 'text'} file")


def _read_chunks(contents: IO[bytes], file: IO[bytes], on_progress: ProgressCallback | None) -> Iterator[bytes]:
    """Yield the bytes of `contents`, which is `file` or its decompressed stream."""
    file_size, size = os.fstat(file.fileno()).st_size, 0
    while chunk := contents.read(_CHUNK_BYTES):
        size += len(chunk)
        if contents is not file:
            check_expansion(size, file_size)
        if on_progress and file_size:
            on_progress(file.tell(), file_size)
        yield chunk


def _load_text(chunks: Iterable[bytes], suffix: str, options: ReadOptions) -> RawTable:
    texts, encoding = decode_chunks(chunks, options.encoding)
    try:
        if suffix in JSON_LINES_SUFFIXES:
            return _load_json_lines("".join(texts))
        return follow_repeated_headers(load_delimited(texts, encoding, options))
    except UnicodeDecodeError as error:
        excerpt = bytes(error.object[max(0, error.start - 12) : error.end + 12])
        raise ValueError(
            f"{excerpt!r} is not {encoding} text; name the file's encoding, such as --encoding cp1252"
        ) from None


def _load_json_lines(text: str) -> RawTable:
    records = []
    for line_number, line in enumerate(text.split("\n"), 1):
        try:
            # Numbers keep their text, so that they are written back as they were.
            record = json.loads(line.strip() or "{}", parse_float=str, parse_int=str, parse_constant=str)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"line {line_number:,} is not valid JSON: {error}") from None
        if not isinstance(record, dict):
            raise ValueError(f"line {line_number:,} is not a JSON object")
        records += [record] if record else []
    keys = list(dict.fromkeys(key for record in records for key in record))
    if not keys or len(keys) > MAX_COLUMNS or len(keys) * len(records) > _MAX_CELLS_PER_CHARACTER * len(text):
        raise ValueError(f"{len(records):,} JSON objects with {len(keys):,} distinct keys do not form a table")
    columns = [pa.chunked_array([[_format_cell(record.get(key)) for record in records]]) for key in keys]
    return RawTable(make_column_names(keys, len(keys)), columns, [keys], 0)


def _load_parquet_directory(path: Path) -> RawTable:
    dataset = ds.dataset(path.resolve(), format="parquet", partitioning="hive")
    # By default only the first file's columns would be read.
    schemas = [dataset.schema, *(fragment.physical_schema for fragment in dataset.get_fragments())]
    schema = pa.unify_schemas(schemas, promote_options="permissive")
    # Sort part.2 before part.10.
    files = sorted(dataset.files, key=lambda name: (len(name), name))
    options = {"format": "parquet", "partitioning": "hive", "partition_base_dir": str(path.resolve())}
    return _convert_arrow_table(ds.dataset(files, schema, **options).to_table())


def _convert_arrow_table(table: pa.Table) -> RawTable:
    if not table.num_rows:
        raise ValueError("the table has no rows")
    names = make_column_names(table.column_names, table.num_columns)
    return RawTable(names, list(map(_decode_text, table.columns)), [table.column_names], 0, schema=table.schema)


def _decode_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert dictionary-encoded text and string views to plain strings."""
    data_type = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    return column.cast(pa.string()) if data_type in (pa.string(), pa.large_string(), pa.string_view()) else column


def _load_npy(file: IO[bytes]) -> RawTable:
    array = np.lib.format.read_array(file, allow_pickle=False)
    if array.ndim not in (1, 2) or array.dtype.kind not in "fiu" or not array.size:
        raise ValueError(f"expected rows and columns of numbers, found {array.dtype} of shape {array.shape}")
    dtype = np.promote_types(array.dtype, np.float32) if array.dtype.kind == "f" else array.dtype
    columns = np.ascontiguousarray(array.reshape(len(array), -1).T, dtype.newbyteorder("="))
    names = make_column_names([], len(columns))
    return RawTable(names, [pa.chunked_array([column]) for column in columns], [], None)


def _load_workbook(file: IO[bytes], options: ReadOptions) -> RawTable:
    if zipfile.is_zipfile(file):
        try:
            members = zipfile.ZipFile(file).infolist()
        except (zipfile.BadZipFile, NotImplementedError) as error:
            raise ValueError(f"not a readable workbook ({error})") from None
        check_expansion(sum(member.file_size for member in members), sum(member.compress_size for member in members))
    file.seek(0)
    try:
        workbook = CalamineWorkbook.from_filelike(file)
        sheets = [
            Worksheet(
                sheet.name,
                sheet.visible == SheetVisibleEnum.Visible,
                workbook.get_sheet_by_name(sheet.name, load_merged_cells=False).to_python(skip_empty_area=False),
            )
            for sheet in workbook.sheets_metadata
            if sheet.typ == SheetTypeEnum.WorkSheet
        ]
    except CalamineError as error:
        raise ValueError(f"not a readable workbook ({error})") from None
    chosen = _choose_worksheet(sheets, options)
    rows = _format_rows(chosen.rows or [])
    layout = find_layout(rows[:MAX_PREAMBLE_ROWS], options.header)
    columns = [pa.chunked_array([column]) for column in zip(*rows[layout.data_start :], strict=True)]
    return RawTable(
        make_column_names(layout.labels, layout.width),
        columns,
        rows[: layout.data_start],
        layout.header_index,
        worksheets=[Worksheet(sheet.title) if sheet is chosen else sheet for sheet in sheets],
        notes=[f"sheet {chosen.title!r} of {len(sheets)}"] if len(sheets) > 1 else [],
    )


def _choose_worksheet(sheets: list[Worksheet], options: ReadOptions) -> Worksheet:
    titles = [sheet.title for sheet in sheets]
    if options.sheet is not None:
        if options.sheet not in titles:
            raise ValueError(f"no sheet is named {options.sheet!r}: {format_list(titles)}")
        return sheets[titles.index(options.sheet)]
    visible = [sheet for sheet in sheets if sheet.is_visible]
    if not visible:
        raise ValueError(f"no sheet is visible ({format_list(titles)}); choose with --sheet")
    tables = [sheet for sheet in visible if _has_table(sheet)] if len(visible) > 1 else visible
    if len(tables) > 1:
        table_titles = format_list(sheet.title for sheet in tables)
        raise ValueError(f"several sheets contain tables ({table_titles}); choose with --sheet")
    return (tables or visible)[0]


def _has_table(sheet: Worksheet) -> bool:
    """Return whether the sheet has several rows with several numbers, as opposed to notes or settings."""
    rows = _format_rows((sheet.rows or [])[:MAX_PREAMBLE_ROWS])
    return sum(sum(classify_cell(cell) in VALUE_KINDS for cell in row) > 1 for row in rows[-200:]) > 1


def _format_rows(rows: Iterable[Iterable[Any]]) -> list[Row]:
    return [list(map(_format_cell, row)) for row in rows]


def _format_cell(value: Any) -> str:
    return repr(value).removesuffix(".0") if isinstance(value, float) else "" if value is None else str(value)
