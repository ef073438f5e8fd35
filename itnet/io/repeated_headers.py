"""Follow a header that is repeated with its columns in another order, as when exports are joined."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from itnet.io.cells import CellKind, classify_cell
from itnet.io.columns import match_names
from itnet.io.layout import VALUE_KINDS, Row, make_column_names, strip_comment_mark
from itnet.io.messages import format_count, format_list
from itnet.io.numbers import IndexArray, match_pattern, to_text
from itnet.io.raw_table import RawTable

_PROBE_COUNT = 3


def follow_repeated_headers(raw_table: RawTable) -> RawTable:
    """Return the table with every row, including each repeated header, in the column order of the first header."""
    if raw_table.header_index is None:
        return raw_table
    width = len(raw_table.columns)
    known_rows = {_trim_row(row) for row in raw_table.header_rows}
    header = _trim_row(raw_table.header_rows[raw_table.header_index])
    rows = _find_candidate_rows(raw_table, header)
    if not rows.size:
        return raw_table
    starts, orders = [0], [list(range(width))]
    for row_index, *cells in zip(rows, *(column.take(rows).to_pylist() for column in raw_table.columns), strict=True):
        row = _trim_row(cells)
        if row == header:
            order = orders[0]
        elif row in known_rows or not _is_header(row, header):
            continue
        else:
            order = _match_header(row, raw_table.names, row_index)
        if order != orders[-1]:
            starts.append(row_index)
            orders.append(order)
    if len(orders) == 1:
        return raw_table
    segments = list(zip(starts, [*starts[1:], raw_table.n_rows], orders, strict=True))
    columns = [
        pa.chunked_array([*raw_table.columns[order[index]][start:stop].chunks for start, stop, order in segments])
        for index in range(width)
    ]
    note = (
        f"{format_count(len(starts) - 1, 'change')} of column order followed by name, from data row {starts[1] + 1:,}"
    )
    return replace(raw_table, columns=columns, notes=[*raw_table.notes, note])


def _trim_row(row: Row) -> tuple[str, ...]:
    cells = [cell.strip().removeprefix("\ufeff") for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return tuple(cells)


def _find_candidate_rows(raw_table: RawTable, header: tuple[str, ...]) -> IndexArray:
    """Return the rows that have a column name in one of the first columns, and no number in any of them."""
    labels = [label for label in header if classify_cell(label) is CellKind.WORD]
    variants = [f"{prefix}{label}" for label in labels for prefix in ("", " ", "\ufeff")]
    variants = pc.ascii_lower(pa.array(variants, pa.string()))
    probes = map(pc.ascii_lower, raw_table.columns[:_PROBE_COUNT])
    rows = np.flatnonzero(np.any([pc.is_in(column, variants).to_numpy() for column in probes], axis=0))
    for index, column in enumerate(raw_table.columns[: 4 * _PROBE_COUNT] if rows.size else []):
        if index >= len(header) or header[index] in labels:
            rows = rows[~match_pattern(to_text(column.take(rows)), "[-+]?[0-9][-0-9.,:/ eE+T]*")]
    return rows


def _is_header(row: tuple[str, ...], header: tuple[str, ...]) -> bool:
    """Return whether `row` labels most columns, unlike a title or a row of data."""
    labels = {cell for cell in row if cell}
    has_values = any(classify_cell(cell) in VALUE_KINDS for cell in labels - set(header))
    return not has_values and len(labels) > 1 and 2 * len(labels) > len(set(header))


def _match_header(row: tuple[str, ...], names: list[str], row_index: int) -> list[int]:
    """Return the position in `row` of each of `names`; absent names get the unlabelled positions."""
    labels = [*strip_comment_mark(list(row), len(names)), *[""] * len(names)][: len(names)]
    new_names = make_column_names(labels, len(names))
    order = match_names(names, new_names)
    unused = [index for index in range(len(names)) if index not in order]
    if unknown := [labels[index] for index in unused if labels[index]]:
        raise ValueError(
            f"data row {row_index + 1:,} is a header with names that the first header lacks ({format_list(unknown)}); "
            "split the file there, or rename the columns"
        )
    return [unused.pop(0) if index is None else index for index in order]
