"""Read an events table whose ``decision`` column the user has edited, and apply it to a checked table."""

import csv
import io
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
lazy import pyarrow.parquet as pq
lazy from python_calamine import CalamineError, CalamineWorkbook

from itnet.cli.review import KEEP, REPAIR, CheckSummary, LabeledEvent
from itnet.io.columns import match_names
from itnet.io.compression import MAX_UNCHECKED_BYTES, decode_chunks, open_decompressed
from itnet.io.layout import SEPARATORS
from itnet.io.messages import format_count, format_list
from itnet.io.raw_table import PARQUET_SUFFIXES, WORKBOOK_SUFFIXES

SENSOR_SEPARATOR = " | "
_REQUIRED_COLUMNS = ("sensors", "first_row", "last_row", "decision")


@dataclass(frozen=True)
class Decision:
    """One line of the table. `location` names the file and the line; rows are one-based data row numbers."""

    location: str
    sensors: str
    kind: str
    first_row: int
    last_row: int
    action: str


def read_decisions(path: Path, encoding: str | None = None) -> list[Decision]:
    """Parse the table at `path`, of `encoding` if it is text; raise ValueError naming the first invalid line."""
    try:
        rows = _load_rows(path, encoding)
    except (ValueError, csv.Error, zipfile.BadZipFile, CalamineError) as error:
        raise ValueError(f"{path}: {error}") from error
    header, *lines = [["" if cell is None else str(cell).strip() for cell in row] for row in rows or [[]]]
    indices = match_names([*_REQUIRED_COLUMNS, "kind"], header)
    for name, index in zip(_REQUIRED_COLUMNS, indices):
        if index is None:
            raise ValueError(f"{path}, line 1: no column is named {name!r}; expected a table from --events")
    decisions = []
    for line_number, line in enumerate(lines, 2):
        *cells, kind = (line[index] if index is not None and index < len(line) else "" for index in indices)
        if not any(cells):
            continue
        location, (sensors, first_row, last_row, action) = f"{path}, line {line_number:,}", cells
        if action.casefold() not in (REPAIR, KEEP):
            raise ValueError(f"{location}: decision is {action!r}; expected {REPAIR!r} or {KEEP!r}")
        bounds = _parse_row(first_row, "first_row", location), _parse_row(last_row, "last_row", location)
        decisions.append(Decision(location, sensors, kind.casefold(), *bounds, action.casefold()))
    return decisions


def apply_decisions(summary: CheckSummary, decisions: Sequence[Decision]) -> CheckSummary:
    """Return `summary` with the `decisions` that differ from those taken. Where two overlap, the shorter applies."""
    table, findings = summary.table, summary.findings
    events: dict[tuple[tuple[int, ...], int, int], list[LabeledEvent]] = defaultdict(list)
    for event in summary.labeled_events:
        events[tuple(event.columns), event.first_row, event.last_row].append(event)
    row_numbers = table.row_indices[table.time_order] + 1
    overrides = []
    for decision in decisions:
        columns = _find_columns(decision, table.names)
        candidates = events[tuple(columns), decision.first_row, decision.last_row]
        matched_event = next((event for event in candidates if decision.kind in ("", event.event.kind)), None)
        if matched_event is None:
            overrides.append((_find_rows(decision, row_numbers), columns, decision))
        elif matched_event.decision != decision.action:
            overrides.append((matched_event.rows, columns, replace(decision, kind=matched_event.event.kind)))

    cleaned, changed = summary.cleaned.copy(), summary.changed.copy()
    is_fillable = ~table.unfillable_mask[table.time_order]
    for rows, columns, decision in sorted(overrides, key=lambda override: override[0].start - override[0].stop):
        if decision.action == REPAIR:
            _check_repairable(summary, decision, columns)
        for column in columns:
            cells = rows, column
            is_selected = (findings.missing[cells] == (decision.kind == "missing")) & is_fillable[cells]
            if decision.action == KEEP:
                np.copyto(cleaned[cells], summary.values[cells], where=is_selected)
                changed[cells] &= ~is_selected
                continue
            # A gap that is already filled keeps the temporal model's estimate.
            is_selected &= np.isnan(cleaned[cells]) | ~findings.missing[cells]
            has_estimate = np.isfinite(findings.expected[cells])
            np.copyto(cleaned[cells], findings.expected[cells], where=is_selected & has_estimate)
            changed[cells] |= is_selected & has_estimate
            if cell_count := int(np.count_nonzero(is_selected & ~has_estimate)):
                warnings.warn(f"{decision.location}: no estimate for {format_count(cell_count, 'cell')}", stacklevel=1)
    return replace(summary, cleaned=cleaned, changed=changed)


def _load_rows(path: Path, encoding: str | None) -> list[list[Any]]:
    """Return every row. The loaders of readings skip blank lines and rows of text, which would drop decisions."""
    with path.open("rb") as file, open_decompressed(file, path) as (contents, suffix):
        data = contents.read(MAX_UNCHECKED_BYTES + 1)
    members = zipfile.ZipFile(io.BytesIO(data)).infolist() if zipfile.is_zipfile(io.BytesIO(data)) else []
    if max(len(data), sum(member.file_size for member in members)) > MAX_UNCHECKED_BYTES:
        raise ValueError(f"a table of decisions may not exceed {MAX_UNCHECKED_BYTES >> 20} MiB, uncompressed")
    if suffix in WORKBOOK_SUFFIXES:
        return CalamineWorkbook.from_filelike(io.BytesIO(data)).get_sheet_by_index(0).to_python(skip_empty_area=False)
    if suffix in PARQUET_SUFFIXES:
        table = pq.ParquetFile(io.BytesIO(data)).read()
        return [table.column_names, *(list(record.values()) for record in table.to_pylist())]
    text = "".join(decode_chunks([data], encoding)[0]).removeprefix("\ufeff")
    separator = max(SEPARATORS, key=text.partition("\n")[0].count)
    return list(csv.reader(io.StringIO(text, newline=""), delimiter=separator))


def _check_repairable(summary: CheckSummary, decision: Decision, columns: list[int]) -> None:
    # Each of two sensors that cannot be told apart is estimated from the other, so repairing both swaps the error.
    if len(columns) != 1:
        raise ValueError(
            f"{decision.location}: sensors is {decision.sensors!r}; {REPAIR!r} requires exactly one sensor's name"
        )
    if summary.monitor.detector_model.settings.is_protected[columns[0]]:
        raise ValueError(f"{decision.location}: cannot repair {decision.sensors!r}, which is a protected column")


def _parse_row(text: str, column: str, location: str) -> int:
    # A spreadsheet may append zero decimals. Three digits after the mark could be a thousands group.
    digits, _, decimals = text.replace(",", ".").partition(".")
    if not digits.isdecimal() or decimals not in ("", "0", "00"):
        raise ValueError(f"{location}: {column} is {text!r}; expected a row number")
    return int(digits)


def _find_rows(decision: Decision, row_numbers: np.ndarray) -> slice:
    """Return the decision's rows as indices in time order, given each index's data row number."""
    indices = []
    for column, row in (("first_row", decision.first_row), ("last_row", decision.last_row)):
        if not (matches := np.flatnonzero(row_numbers == row).tolist()):
            raise ValueError(
                f"{decision.location}: {column} is {row}, which is not a row of readings; "
                f"expected {row_numbers.min()} to {row_numbers.max()}"
            )
        indices += matches
    return slice(min(indices), max(indices) + 1)


def _find_columns(decision: Decision, names: list[str]) -> list[int]:
    if not decision.sensors:
        return []
    if (column := _find_column(decision.sensors, names)) is not None:
        return [column]
    columns = []
    for name in decision.sensors.split(SENSOR_SEPARATOR):
        if (column := _find_column(name, names)) is None:
            raise ValueError(
                f"{decision.location}: no sensor is named {name!r}; the sensors are {format_list(names, 12)}"
            )
        columns.append(column)
    return columns


def _find_column(text: str, names: list[str]) -> int | None:
    """Match a name whose formula-escaping apostrophe may remain, or that a spreadsheet has converted to a number."""
    for name in (text, text.removeprefix("'")):
        if name in names:
            return names.index(name)
    matches = []
    for column, name in enumerate(names):
        with suppress(ValueError):
            matches += [column] if float(name) == float(text.replace(",", ".")) else []
    if matches:
        return matches[0] if len(matches) == 1 else None
    return match_names([text], names)[0]
