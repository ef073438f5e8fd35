"""Detect the separator, the header and the first data row from the leading rows of a table."""

import csv
import math
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

from itnet.io.cells import UNIT, CellKind, classify_cell, normalize_name, parse_number
from itnet.io.messages import format_list

SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
# The data must start within this many rows.
MAX_PREAMBLE_ROWS = 10_000
VALUE_KINDS = (CellKind.NUMBER, CellKind.DATE, CellKind.CLOCK)
_PROFILE_ROW_COUNT = 20
_PROFILE_CHARACTERS = 5_000
_WIDTH_PENALTY = 0.5
_MIN_RUN_LENGTH = 5
_COMMENT_MARK = re.compile(r"(?:#+|//|[%!](?= |$)) *")
# An EnergyPlus weather file has no header; its format fixes the columns.
_EPW_NAMES = (
    "year month day hour minute data_source dry_bulb dew_point relative_humidity pressure extraterrestrial_horizontal "
    "extraterrestrial_direct horizontal_infrared global_horizontal direct_normal diffuse_horizontal "
    "global_illuminance direct_illuminance diffuse_illuminance zenith_luminance wind_direction wind_speed "
    "total_sky_cover opaque_sky_cover visibility ceiling_height weather_observation_flag weather_code "
    "precipitable_water aerosol_optical_depth snow_depth days_since_snow albedo precipitation_depth precipitation_hours"
)
_TIME_LABEL = re.compile(r"\s*(?:date|time)[a-z /]*$", re.IGNORECASE)

type Row = list[str]


@dataclass(frozen=True)
class Layout:
    """Zero-based row indices of the header and the data, the header's labels, and the column count."""

    header_index: int | None
    labels: Row
    data_start: int
    width: int


def split_line(line: str, separator: str) -> Row:
    text = line.strip() if separator == " " else line.rstrip("\r\n")
    if '"' not in text:
        # The csv module limits a cell's length, which a whole line exceeds under a wrong separator.
        cells = text.split(separator) if text else []
        return list(filter(None, cells)) if separator == " " else [cell.lstrip(" ") for cell in cells]
    try:
        return next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return [text]


def strip_comment_mark(row: Row, width: int) -> Row:
    """Return the labels of a header that is written as a comment, as in "#YY MM" or "# a b"."""
    if not row or not (mark := _COMMENT_MARK.match(row[0])):
        return row
    label = row[0][mark.end() :]
    if label:
        return [label, *row[1:]]
    return row[1:] if len(row) > width else row


def find_separator(lines: Sequence[str]) -> str:
    """Return the separator that yields the most numbers and dates in the last of `lines`."""
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[0], re.IGNORECASE)):
        return declared[1]
    prefixes = (line[:_PROFILE_CHARACTERS] for line in reversed(lines))
    lines = list(islice((line for line in prefixes if any(map(str.isdigit, line))), _PROFILE_ROW_COUNT))

    def count_values(separator: str) -> int:
        rows = [split_line(line, separator) for line in lines]
        return sum(classify_cell(cell) in VALUE_KINDS for row in rows if len(row) > 1 for cell in row)

    # Timestamps contain spaces, so the space is only tried when no other separator yields values.
    value_counts = {separator: count_values(separator) for separator in SEPARATORS if separator != " "}
    best = max(value_counts, key=value_counts.__getitem__)
    return best if value_counts[best] else " " if count_values(" ") else ","


def is_station_row(row: Row) -> bool:
    """Return whether `row` is the station description that starts a Campbell TOA5 file."""
    return row[:1] == ["TOA5"]


def is_status_row(row: Row) -> bool:
    """Return whether every cell is a word such as NaN or Shutdown; a row of units may be all dashes."""
    return len(row) > 1 and all(cell.strip()[:1].isalpha() and classify_cell(cell) is CellKind.STATUS for cell in row)


def find_layout(rows: Sequence[Row], header: int | None = None) -> Layout:
    """Locate the header and the data. `header` is a one-based row number, 0 for no header, or None to detect it."""
    if not any(cell.strip() for row in rows for cell in row):
        raise ValueError("the file is empty")
    rows = [[] if is_station_row(row) else row for row in rows]
    profile = RowProfile(rows)
    if header is None and len(rows) > 8 and (rows[0][:1], rows[7][:1]) == (["LOCATION"], ["DATA PERIODS"]):
        return Layout(7, _EPW_NAMES.split()[: profile.width], 8, profile.width)
    if header is None:
        first_typical = next((index for index in range(len(rows)) if profile.is_typical(rows, index)), 0)
        header_index = profile.find_header(rows[:first_typical])
        next_rows = [row for row in rows[first_typical + 1 :][:9] if row]
        if header_index is None and rows[first_typical] and _is_numeric_header(rows[first_typical], next_rows):
            header_index = first_typical
    elif header > len(rows):
        raise ValueError(f"--header {header} exceeds the sampled {len(rows):,} rows")
    else:
        header_index = header - 1 if header else None
    candidates = range(0 if header_index is None else header_index + 1, len(rows))
    data_rows = (
        k for k in candidates if profile.is_data_row(rows[k]) or (not profile.has_dated_rows and is_status_row(rows[k]))
    )
    data_start = next(data_rows, None)
    if data_start is None:
        raise ValueError("there are no rows of numbers below the column names")
    labels = [] if header_index is None else strip_comment_mark(rows[header_index], profile.width)
    labels = label_clock_column(labels, rows[data_start])
    return Layout(header_index, labels, data_start, max(profile.width, len(labels)))


def label_clock_column(labels: Row, data_row: Row) -> Row:
    """Add a label if a separating space has split the timestamps below one label into a date and a time of day."""
    kinds = [classify_cell(cell) for cell in data_row[:2]]
    if labels and len(labels) + 1 == len(data_row) and kinds == [CellKind.DATE, CellKind.CLOCK] and data_row[-1]:
        return [labels[0], "time of day", *labels[1:]]
    return labels


def make_column_names(header: Iterable[str], width: int) -> list[str]:
    """Return a unique name for each column; an unnamed column is named by its one-based index."""
    labels = [normalize_name(name) for name in header]
    labels += [""] * (width - len(labels))
    used_names, occurrences, names = set(labels), Counter[str](), []
    for index, name in enumerate(labels, 1):
        unique = stem = name or f"column {index}"
        occurrences[stem] += 1
        if not name or occurrences[stem] > 1:
            while unique in used_names:
                unique = f"{stem} ({occurrences[stem]})"
                occurrences[stem] += unique in used_names
            used_names.add(unique)
        names.append(unique)
    return names


class RowProfile:
    """The cell kinds of a data row, estimated from the last rows of a sample that contain values."""

    def __init__(self, rows: Sequence[Row]) -> None:
        sampled_kinds: list[list[CellKind]] = []
        for row in reversed(rows):
            kinds = [classify_cell(cell) for cell in row]
            if any(kind in VALUE_KINDS for kind in kinds):
                sampled_kinds.append(kinds)
                if len(sampled_kinds) == _PROFILE_ROW_COUNT:
                    break
        if not sampled_kinds:
            raise ValueError("there are no rows of numbers")
        self.width = statistics.mode(map(len, sampled_kinds))
        sampled_kinds = [kinds for kinds in sampled_kinds if len(kinds) == self.width]
        self.value_indices: list[int] = []
        self.date_indices: list[int] = []
        for index, column in enumerate(zip(*sampled_kinds, strict=True)):
            if sum(kind in VALUE_KINDS for kind in column) >= max(1, column.count(CellKind.WORD)):
                self.value_indices.append(index)
            if 2 * column.count(CellKind.DATE) > len(column):
                self.date_indices.append(index)
        if not self.value_indices:
            raise ValueError("there are no columns of numbers")
        self.median_value_count = statistics.median_high(
            sum(kinds[index] in VALUE_KINDS for index in self.value_indices) for kinds in sampled_kinds
        )
        self.has_dated_rows = any(self._has_date(row) and self._is_mostly_numeric(row) for row in reversed(rows))

    def is_typical(self, rows: Sequence[Row], index: int) -> bool:
        row = rows[index]
        if self.has_dated_rows:
            return self._has_date(row) and self._is_mostly_numeric(row)
        if _is_comment(row) or not self._is_mostly_numeric(row):
            return False
        if len(row) >= self.width and not "".join(row[self.width :]).strip():
            return True
        # A preamble may have a few lists of numbers of other lengths; a run of them is an earlier part of the table.
        run = rows[index : index + _MIN_RUN_LENGTH]
        return all(len(other) == len(row) and self._is_mostly_numeric(other) for other in run)

    def is_data_row(self, row: Row) -> bool:
        """Return whether a row below the header is data, even if most of its values are missing."""
        if self.has_dated_rows:
            return self._has_date(row)
        if _is_comment(row):
            return False
        kinds = self._classify_values(row)
        return self._count_values(row) > kinds.count(CellKind.WORD) or self._is_mostly_numeric(row)

    def find_header(self, rows: Sequence[Row]) -> int | None:
        """Return the index of the row with the most distinct labels; units and group names repeat."""
        best_index, best_score = None, 0.0
        for index, row in enumerate(rows):
            if not row or is_station_row(row) or self.is_data_row(row):
                continue
            row = strip_comment_mark(row, self.width)
            labels = [cell.strip() for cell in take_cells(row, self.value_indices) if cell.strip()]
            if 2 * len(labels) <= len(self.value_indices) - len(self.date_indices):
                continue
            score = len(set(labels)) + 0.5 * any(map(_TIME_LABEL.match, take_cells(row, self.date_indices)))
            # A sentence that is split at spaces or commas can have as many distinct words as the header.
            score *= _WIDTH_PENALTY if "".join(row[self.width :]).strip() else 1
            wins_tie = score == best_score and best_index is not None and self._is_preamble_row(rows, best_index)
            if score > best_score or wins_tie:
                best_index, best_score = index, score
        return best_index

    def _is_preamble_row(self, rows: Sequence[Row], index: int) -> bool:
        """Return whether `rows[index]` resembles export metadata rather than a header."""
        row = strip_comment_mark(rows[index], self.width)
        return (
            len(row) != self.width
            or row[0].rstrip().endswith(":")
            or self._count_values(row) > 0
            or any(
                not "".join(rows[later]).strip(" #") for later in range(index + 1, len(rows) - 1)[:_PROFILE_ROW_COUNT]
            )
        )

    def _classify_values(self, row: Row) -> list[CellKind]:
        return [classify_cell(cell) for cell in take_cells(row, self.value_indices)]

    def _count_values(self, row: Row) -> int:
        return sum(kind in VALUE_KINDS for kind in self._classify_values(row))

    def _is_mostly_numeric(self, row: Row) -> bool:
        return 2 * self._count_values(row) > self.median_value_count

    def _has_date(self, row: Row) -> bool:
        return CellKind.DATE in map(classify_cell, take_cells(row, self.date_indices))


def _is_comment(row: Row) -> bool:
    """Return whether `row` starts with "#" and a space; "#N/A" is a cell of data."""
    return bool(row) and row[0].partition(" ")[0] == "#"


def take_cells[Cell](row: Sequence[Cell], indices: Iterable[int]) -> list[Cell]:
    """Return the cells at `indices`, omitting those past the end of a short row."""
    return [row[index] for index in indices if index < len(row)]


def _is_numeric_header(row: Row, next_rows: Sequence[Row]) -> bool:
    """Return whether a numeric first row is a header, such as 0, 1, 2, wavelengths, or "80 m"."""
    if not next_rows:
        return False
    if any(predicate(row) and not any(map(predicate, next_rows)) for predicate in (_is_evenly_spaced, _has_units)):
        return True
    cells = [cell.strip() for cell in row]
    if len(set(cells)) == len(cells) > 2 and all(map(str.isdecimal, cells)):
        other_cells = [cell.strip() for other in next_rows for cell in other]
        if len(next_rows) > 4 and not any(map(str.isdecimal, other_cells)):
            raise ValueError(
                f"the first row ({format_list(cells, 3)}) could be a header or data; "
                "pass --header with its row number, or --header none"
            )
    return False


def _is_evenly_spaced(row: Row) -> bool:
    values = [parse_number(cell, ".") for cell in row[classify_cell(row[0]) is not CellKind.NUMBER :]]
    steps = [right - left for left, right in pairwise(values)]
    return len(steps) > 1 and all(step and math.isclose(step, steps[0]) for step in steps)


def _has_units(row: Row) -> bool:
    return all(re.search(f"{UNIT}$", cell[-20:]) for cell in row)
