"""Tell rows of data from totals, notes, blank rows and repeated headers."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from itnet.io.cells import CellKind, classify_cell, make_name_key
from itnet.io.messages import format_list
from itnet.io.numbers import BoolArray, IndexArray, count_texts, is_text, match_pattern, to_text
from itnet.io.raw_table import RawTable
from itnet.io.time_columns import ParsedTimes

_MAX_CHECKED_ROWS = 1000
_SUMMARY_LABEL = (
    r"(?i)\s*(?:(?:grand |sub)?totals?|sum|summe|gesamt|average|avg|mean|median|min(?:imum)?"
    r"|max(?:imum)?|std ?dev|count):?\s*"
)


def find_data_rows(raw_table: RawTable, times: ParsedTimes | None) -> BoolArray:
    """Return a mask that excludes totals, repeated headers and, if there are times, rows without one."""
    if times:
        is_data = ~np.isnat(times.local)
        if not is_data.any() or 2 * is_data.sum() < _count_used_rows(raw_table.columns):
            raise ValueError(
                f"most rows have no time in column {raw_table.names[times.column_indices[0]]!r}; name the "
                "right column with --time, or read the rows in file order with --time none"
            )
        _check_no_unknown_header(raw_table, is_data)
        return is_data
    is_data = np.arange(raw_table.n_rows) < _count_used_rows(raw_table.columns)
    first, last = raw_table.columns[0], raw_table.columns[-1]
    if is_text(first) and is_text(last) and len(raw_table.columns) > 1:
        # In a column of labels, "max" may name a case; only trailing rows are summaries or notes.
        is_single_cell = np.arange(raw_table.n_rows) >= _count_used_rows(raw_table.columns[1:])
        is_note = is_single_cell & ~match_pattern(first, r"[-+0-9.,eE ]+")
        is_footer = is_note | match_pattern(first, _SUMMARY_LABEL) | ~is_data
        is_data &= ~np.logical_and.accumulate(is_footer[::-1])[::-1]
        is_data &= ~match_pattern(first, r"\s*#\s.*") & ~_match_header_rows(raw_table, first, last)
    if not is_data.any():
        raise ValueError("there are no rows of numbers")
    return is_data


def find_untimed_rows(raw_table: RawTable, is_data: BoolArray, time_indices: Sequence[int]) -> IndexArray:
    """Return the rows outside `is_data` that are records although their time is blank or a status word."""
    rows = np.flatnonzero(~is_data)
    if not (rows.size and time_indices):
        return rows[:0]
    columns = [column.take(rows) for column in raw_table.columns]
    is_record = np.any([_find_nonempty_cells(column) for column in columns], axis=0)
    for index in time_indices:
        text = to_text(columns[index])
        captions = [cell for cell in count_texts(text) if classify_cell(cell) is CellKind.WORD]
        is_record &= ~pc.is_in(text, pa.array(captions, pa.string())).to_numpy()
    if is_text(columns[0]) and is_text(columns[-1]):
        is_record &= ~match_pattern(columns[0], rf"{_SUMMARY_LABEL}|#(?:\s|[a-z]+$).*")
        is_record &= ~_match_header_rows(raw_table, columns[0], columns[-1])
    return rows[is_record]


def _check_no_unknown_header(raw_table: RawTable, is_data: BoolArray) -> None:
    """Raise ValueError if a row among the data labels every column, and has no label of the first header."""
    rows = np.flatnonzero(~is_data[: len(is_data) - is_data[::-1].argmax()])[:_MAX_CHECKED_ROWS]
    if not rows.size or not all(map(is_text, raw_table.columns)) or len(raw_table.columns) < 3:
        return
    known_labels = {make_name_key(cell) for row in raw_table.header_rows for cell in row}
    for row, *cells in zip(rows, *(to_text(column.take(rows)).to_pylist() for column in raw_table.columns)):
        is_header = len(set(cells)) == len(cells) and all(classify_cell(cell) is CellKind.WORD for cell in cells)
        if is_header and known_labels.isdisjoint(map(make_name_key, cells)):
            raise ValueError(
                f"data row {row + 1:,} is a header with other names ({format_list(cells)}); split the file there"
            )


def _match_header_rows(raw_table: RawTable, first: pa.ChunkedArray, last: pa.ChunkedArray) -> BoolArray:
    """Return which rows repeat the names or the units, judging by their `first` and `last` cells."""
    is_repeat = np.zeros(len(first), bool)
    first, last = (pc.utf8_lower(pc.utf8_ltrim(column, " \ufeff")) for column in (first, last))
    for row in raw_table.header_rows[raw_table.header_index or 0 :][:10]:
        if len(row) == len(raw_table.columns) and classify_cell(row[-1]) is CellKind.WORD:
            is_equal = pc.equal(first, row[0].lower()), pc.equal(last, row[-1].lower())
            is_repeat |= pc.and_(*is_equal).fill_null(False).to_numpy()
    return is_repeat


def _find_nonempty_cells(column: pa.ChunkedArray) -> BoolArray:
    return (pc.not_equal(to_text(column), "") if is_text(column) else column.is_valid()).to_numpy()


def _count_used_rows(columns: list[pa.ChunkedArray]) -> int:
    """Return the row count without trailing blank rows."""
    length = 0
    for column in columns:
        if not is_text(column) or length == len(column) or (column[-1].as_py() or "").strip():
            return len(column)
        length += len(np.trim_zeros(_find_nonempty_cells(column[length:]), "b"))
    return length
