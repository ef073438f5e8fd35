"""Split delimited text into columns of text, in blocks of rows that are parsed in parallel."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from itnet.io.layout import MAX_PREAMBLE_ROWS, Row, find_layout, find_separator, make_column_names, split_line
from itnet.io.messages import format_count
from itnet.io.options import ReadOptions
from itnet.io.raw_table import MAX_COLUMNS, Dialect, RawTable

# The data must start within this many characters.
_SAMPLE_CHARACTERS = 4_000_000
# Each block holds at least this many characters per column, to amortize the cost of a column's chunk.
_BLOCK_CHARACTERS_PER_COLUMN = 4096
_MAX_BLOCK_CHARACTERS = 1 << 30
# Short rows are padded to the table's width: this limits the padding, in cells per character of the block.
_MAX_PADDING_RATIO = 20
_BYTE_ORDER_MARK = "\ufeff"


class _Block(NamedTuple):
    table: pa.Table
    # The text of the rows that have another width, by their index among all rows of the block.
    invalid_rows: dict[int, str]
    has_quotes: bool


def load_delimited(texts: Iterator[str], encoding: str, options: ReadOptions) -> RawTable:
    """Load a table from consecutive pieces of its text."""
    head = ""
    while len(head) <= _SAMPLE_CHARACTERS and (text := next(texts, None)) is not None:
        head += text
    prefix = _BYTE_ORDER_MARK if head.startswith(_BYTE_ORDER_MARK) else ""
    lines = list(islice(io.StringIO(head[len(prefix) : _SAMPLE_CHARACTERS], newline=""), MAX_PREAMBLE_ROWS))
    if len(head) > _SAMPLE_CHARACTERS and len(lines) > 1:
        lines.pop()
    try:
        separator = options.separator or find_separator(lines)
        rows, line_offsets = _split_records(lines, separator)
    except csv.Error as error:
        raise ValueError(f"not a table of text, or a quote is not closed ({error})") from None
    if (width := max(map(len, rows), default=0)) > MAX_COLUMNS:
        raise ValueError(f"{width:,} columns exceed the limit of {MAX_COLUMNS:,}")
    layout = find_layout(rows, options.header)
    header, first_data_line = layout.labels, line_offsets[layout.data_start]

    body = chain([head[len(prefix) + sum(map(len, lines[:first_data_line])) :]], texts)
    blocks = _parse_blocks(body, separator, layout.width, options.thread_count)
    columns, notes = _join_blocks(blocks, separator, layout.width)
    if any(block.has_quotes for block in blocks):
        _check_quotes(columns, separator)
    if header and any(_has_text(column) for column in columns[len(header) :]):
        raise ValueError(
            f"line {line_offsets[layout.header_index or 0] + 1} has {format_count(len(header), 'name')}, but the rows "
            f"have {layout.width} cells; name every column, or set --header or --separator"
        )
    newline = lines[0][len(lines[0].rstrip("\r\n")) :] or "\n"
    dialect = Dialect(separator, newline, encoding, prefix)
    names = make_column_names(header, layout.width)
    return RawTable(names, columns, rows[: layout.data_start], layout.header_index, dialect, notes=notes)


def _split_records(lines: list[str], separator: str) -> tuple[list[Row], list[int]]:
    """Return the rows and the line offset of each; a quoted cell can span lines."""
    source = (line.strip() for line in lines) if separator == " " else lines
    reader = csv.reader(source, delimiter=separator, skipinitialspace=True)
    rows, line_offsets = [], [0]
    for row in reader:
        rows.append(row)
        line_offsets.append(reader.line_num)
    return rows, line_offsets


def _check_quotes(columns: list[pa.ChunkedArray], separator: str) -> None:
    """Raise ValueError if a cell contains whole rows, the result of an unclosed quote."""
    for column in columns:
        if (pc.max(pc.binary_length(column)).as_py() or 0) > 2 * len(columns):
            rows = np.flatnonzero(pc.match_substring_regex(column, "[\r\n].*[0-9]").to_numpy())
            for row, cell in zip(rows, column.take(rows).to_pylist()):
                if any(
                    line.count(separator) == len(columns) - 1
                    for line in cell.splitlines(True)[1:]
                    if line[-1] in "\r\n"
                ):
                    raise ValueError(f"data row {row + 1:,} opens a quote that is not closed on that row")


def _has_text(column: pa.ChunkedArray) -> bool:
    return pc.any(pc.not_equal(pc.utf8_trim_whitespace(column), "")).as_py()


def _split_at_rows(texts: Iterator[str], min_length: int) -> Iterator[str]:
    """Regroup `texts` into blocks that end at a line break outside quotes."""
    parts: list[str] = []
    length = quote_count = 0
    for text in texts:
        end = text.rfind("\n") + 1 or text.rfind("\r") + 1
        length += len(text)
        if length > _MAX_BLOCK_CHARACTERS:
            raise ValueError(f"a row or an unclosed quote exceeds {_MAX_BLOCK_CHARACTERS:,} characters")
        quote_count += text.count('"') if '"' in text else 0
        if end and length >= min_length and (quote_count - text.count('"', end)) % 2 == 0:
            yield "".join([*parts, text[:end]])
            parts, length = [text[end:]], len(text) - end
        else:
            parts.append(text)
    yield "".join(parts)


def _parse_blocks(texts: Iterator[str], separator: str, width: int, thread_count: int) -> list[_Block]:
    blocks: list[_Block] = []
    pending: deque[Future[_Block]] = deque()
    with ThreadPoolExecutor(thread_count) as executor:
        for text in filter(None, _split_at_rows(texts, _BLOCK_CHARACTERS_PER_COLUMN * width)):
            pending.append(executor.submit(_parse_block, text, separator, width))
            # A bounded queue limits the memory, and keeps the progress bar in step with the work.
            if len(pending) > 2 * thread_count:
                blocks.append(pending.popleft().result())
        return blocks + [future.result() for future in pending]


def _parse_block(text: str, separator: str, width: int) -> _Block:
    has_quotes, content = '"' in text, text.encode()
    if separator == " ":
        content = re.sub(rb"(?m)^ | (?=\r?$)", b"", re.sub(rb"  +", b" ", content))
    elif has_quotes:
        # Arrow treats a quote as literal text unless it directly follows the separator.
        content = content.replace(f'{separator} "'.encode(), f'{separator}"'.encode())
    invalid_rows: dict[int, str] = {}

    def record_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        invalid_rows[row.number - 1] = row.text
        return "skip"

    keys = [str(index) for index in range(width)]
    table = pyarrow.csv.read_csv(
        pa.py_buffer(content or b"\n"),
        # Arrow numbers invalid rows only when it reads on one thread.
        pyarrow.csv.ReadOptions(column_names=keys, use_threads=False, block_size=len(content) + 1),
        pyarrow.csv.ParseOptions(
            delimiter=separator, newlines_in_values=has_quotes, invalid_row_handler=record_invalid_row
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string()), check_utf8=False),
    )
    if len(invalid_rows) * width > _MAX_PADDING_RATIO * max(len(content), 1 << 16):
        raise ValueError(f"most rows have far fewer than the table's {width:,} cells; check --separator and --header")
    return _Block(table, invalid_rows, has_quotes)


def _join_blocks(blocks: list[_Block], separator: str, width: int) -> tuple[list[pa.ChunkedArray], list[str]]:
    """Return the columns of all blocks, with short rows padded, and a note on those rows."""
    tables, short_rows, first_row = [], [], 0
    for table, invalid_rows, _ in blocks:
        if invalid_rows:
            rows = [_pad_row(first_row + index, text, separator, width) for index, text in invalid_rows.items()]
            is_invalid = np.zeros(table.num_rows + len(rows), bool)
            is_invalid[list(invalid_rows)] = True
            row_order = np.argsort(np.argsort(is_invalid, kind="stable"))
            # A line of spaces is a blank line, not a row of missing values.
            row_order = np.delete(row_order, [index for index, text in invalid_rows.items() if not text.strip(" ")])
            padded = pa.table(list(zip(*rows, strict=True)), schema=table.schema)
            table = pa.concat_tables([table, padded]).take(row_order)
            short_rows += [first_row + k for k, text in invalid_rows.items() if 0 < text.count(separator) < width - 1]
        tables.append(table)
        first_row += table.num_rows
    if not first_row:
        raise ValueError("there are no rows of numbers")
    notes = [
        f"{format_count(len(short_rows), 'short row')}, from data row {index + 1:,}: the last cells are gaps"
        for index in short_rows[:1]
    ]
    return pa.concat_tables(tables).columns, notes


def _pad_row(index: int, text: str, separator: str, width: int) -> Row:
    if text.count('"') % 2 and "\n" in text:
        raise ValueError(f"data row {index + 1:,} opens a quote that is never closed")
    row = split_line(text, separator)
    if "".join(row[width:]).strip():
        raise ValueError(
            f"data row {index + 1:,} has {len(row)} cells where the table has {width}: "
            f"{text[:60]!r}; quote any cell that contains {separator!r}"
        )
    return row[:width] + [""] * (width - len(row))
