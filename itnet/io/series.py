"""Split a table into one series of cells per sensor. The layout is wide, long, or has one time column per tag."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, repeat

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from itnet.io.cells import CellKind, is_time_name, make_name_key
from itnet.io.columns import select_columns
from itnet.io.layout import make_column_names
from itnet.io.messages import format_list
from itnet.io.numbers import BoolArray, IndexArray, is_numeric, is_text, parse_numbers, to_text
from itnet.io.options import ReadOptions
from itnet.io.raw_table import MAX_COLUMNS, RawTable
from itnet.io.roles import is_measurement_or_counter
from itnet.io.time_columns import ParsedTimes, parse_times
from itnet.io.time_fields import HEAD_ROW_COUNT, ColumnSample, Samples, classify_time_column, find_time_fields

_SPREAD_ROW_COUNT = 12
_TAG_NAME = re.compile(
    r"(?:tag|sensor|(?:pi|data)?point|var(?:iable)?|param(?:eter)?|channel|metric|signal|entity|field|measurement|topic)"
    r"(?:id|name|path|code|key|no)?"
)
_SITE_NAME = re.compile(r"(?:stn|stations?|site|device|host|turbine|location|node|asset|meter)(?:id|name|code|no)?")
# These name the tag only beside a single column of values.
_GENERIC_TAG_NAME = re.compile("name|id|item|key|path")
_VALUE_NAME = re.compile(r"(?:int|float|double|numeric|num|var|tag|raw)?(?:value|val|wert|state|reading|result)")
_OTHER_CLOCK_NAME = re.compile("utc|gmt|local|end", re.IGNORECASE)


@dataclass(frozen=True)
class Series:
    """The cells of one possible sensor: the `rows` of the raw column `column_index`."""

    name: str
    column_index: int
    rows: IndexArray
    cells: pa.ChunkedArray
    # For all raw rows.
    times: ParsedTimes | None


def sample_table(raw_table: RawTable) -> dict[int, ColumnSample]:
    """Return the same rows of each column of text, numbers or times."""
    starts = np.linspace(HEAD_ROW_COUNT, raw_table.n_rows, _SPREAD_ROW_COUNT, endpoint=False)
    # The irregular offsets avoid sampling one phase of a daily cycle.
    starts = np.unique(np.minimum(starts.astype(int) + np.arange(_SPREAD_ROW_COUNT) ** 2 % 7, raw_table.n_rows - 1))
    starts = starts[starts >= HEAD_ROW_COUNT]
    samples = {}
    for index, column in enumerate(raw_table.columns):
        data_type = column.type
        is_time = pa.types.is_timestamp(data_type) or pa.types.is_date(data_type) or pa.types.is_time(data_type)
        if is_text(column) or is_numeric(column) or is_time or pa.types.is_boolean(data_type):
            parts = [column[:HEAD_ROW_COUNT], *(column[start : start + 1] for start in starts)]
            cells = to_text(pa.chunked_array([*part.chunks for part in parts], data_type).combine_chunks())
            samples[index] = ColumnSample(raw_table.names[index], cells.to_pylist())
    return samples


def split_wide_table(raw_table: RawTable, is_data: BoolArray, times: ParsedTimes | None) -> list[Series]:
    rows = np.flatnonzero(is_data)
    return [_create_series(raw_table, index, is_data, rows, times) for index in range(len(raw_table.columns))]


def _create_series(
    raw_table: RawTable, index: int, is_data: BoolArray, rows: IndexArray, times: ParsedTimes | None
) -> Series:
    column = raw_table.columns[index]
    is_contiguous = rows.size and rows[-1] - rows[0] + 1 == len(rows)
    cells = column[rows[0] : rows[-1] + 1] if is_contiguous else column.filter(is_data)
    return Series(raw_table.names[index], index, rows, cells, times)


def _may_hold_readings(sample: ColumnSample) -> bool:
    return sample.kind in (CellKind.NUMBER, CellKind.STATUS, CellKind.EMPTY)


def split_per_tag_table(raw_table: RawTable, samples: Samples, options: ReadOptions) -> list[Series] | None:
    """Return the series of a table in which columns of readings have their own time columns, or else None."""
    requested = select_columns(options.time, raw_table.names, "--time")
    candidates = {index: samples[index] for index in requested or samples if index in samples}
    roles = {index: classify_time_column(sample, bool(requested)) for index, sample in candidates.items()}
    role = "date" if "date" in roles.values() else "serial"
    anchors = [index for index in candidates if roles[index] == role and _dates_each_row(samples, index)]
    if len(anchors) < 2:
        return None
    windows = pairwise([*anchors, len(raw_table.columns)])
    groups = []
    for start, stop in windows:
        # Only the anchor is known to be a time; its neighbour may add a time of day.
        window = {index: candidates[index] for index in range(start, stop) if index in candidates}
        fields = find_time_fields(window, True, options.date_order) if requested else find_time_fields(window)
        groups.append(fields or {role: start})
    time_indices = {index for fields in groups for index in fields.values()}
    readings = [index for index, sample in samples.items() if index not in time_indices and _may_hold_readings(sample)]
    numeric = [index for index in readings if samples[index].kind is CellKind.NUMBER]
    # In "value, time, value, time", each time follows its readings.
    is_time_last = bool(numeric) and numeric[0] < anchors[0] and numeric[-1] < anchors[-1]
    owners = np.clip(np.searchsorted(anchors, readings) - (not is_time_last), 0, len(anchors) - 1)
    sizes = np.bincount(owners[np.isin(readings, numeric)], minlength=len(anchors))
    used = np.flatnonzero(sizes).tolist()
    if len(used) < (len(anchors) if requested else 2):
        return None
    times = {group: parse_times(raw_table, groups[group], options) for group in used}
    is_uniform = len(set(sizes[used])) == 1
    if not requested and all(_is_aligned(raw_table, times[used[0]], times[group], is_uniform) for group in used[1:]):
        return None
    series, labels = [], []
    for index, group in zip(readings, owners.tolist(), strict=True):
        if group in times:
            is_data = ~np.isnat(times[group].local)
            series.append(_create_series(raw_table, index, is_data, np.flatnonzero(is_data), times[group]))
            labels.append(_find_tag_label(raw_table, index, anchors[group] if sizes[group] == 1 else index))
    return [replace(item, name=name) for item, name in zip(series, make_column_names(labels, 0), strict=True)]


def _dates_each_row(samples: Samples, index: int) -> bool:
    """Return whether a time column, with the times of day beside it, varies from row to row."""
    clock = samples.get(index + 1)
    clocks = clock.cells if clock and clock.kind is CellKind.CLOCK else repeat("")
    pairs = [pair for pair in zip(samples[index].cells, clocks) if pair[0]]
    return 2 * len(set(pairs)) > len(pairs)


def _find_tag_label(raw_table: RawTable, index: int, time_index: int) -> str:
    """Return the name of a column of readings or, if that is blank or "Value", the tag above it or above its times."""
    rows = raw_table.header_rows[: (raw_table.header_index or 0) + 1][::-1][:3]
    for column in (index, time_index):
        for label in (row[column].strip() for row in rows if column < len(row)):
            if label and not _VALUE_NAME.fullmatch(make_name_key(label)) and not is_time_name(label):
                return label
    return raw_table.names[index]


def _is_aligned(raw_table: RawTable, first: ParsedTimes, other: ParsedTimes, is_uniform: bool) -> bool:
    """Return whether the times `first` also date the readings beside `other`."""
    has_first, has_other = ~np.isnat(first.local), ~np.isnat(other.local)
    steps = np.abs(np.diff(first.local[has_first]) / np.timedelta64(1, "s"))
    if np.any(has_other & ~has_first) or not steps.any() or not has_other.any():
        return not has_other.any()
    differences = (other.local - first.local)[has_other] / np.timedelta64(1, "s")
    # The time of a maximum, or the end of an interval, is within one step of its row's time.
    if np.abs(differences).max() <= np.median(steps[steps > 0]) * (0.5 if is_uniform else 1):
        return True
    names = [raw_table.names[times.column_indices[0]] for times in (first, other)]
    if np.ptp(differences) > 3600 or np.any(differences % 900):
        return False
    if len({bool(_OTHER_CLOCK_NAME.search(name)) for name in names}) > 1 or not is_uniform:
        if any(map(_OTHER_CLOCK_NAME.search, names)):
            return True
        raise ValueError(
            f"the time columns {names[0]!r} and {names[1]!r} could be two time zones, or each date the readings "
            "beside it; pass --time with one of them, or with both"
        )
    return False


def split_long_table(
    raw_table: RawTable, samples: Samples, times: ParsedTimes, options: ReadOptions
) -> tuple[list[Series], list[int]] | None:
    """Return the series of a table with a row per tag and time, and the indices of its tag columns; or else None."""
    requested = select_columns(options.tag, raw_table.names, "--tag")
    name_keys = {index: make_name_key(sample.name) for index, sample in samples.items()}
    ranks = {index: _rank_tag_name(key) for index, key in name_keys.items()}
    # Integers under any other name can be tags only beside one column of values; they get the rank -1.
    integers = [index for index, sample in samples.items() if sample.numbers.size and not np.any(sample.numbers % 1)]
    numeric_count = sum(sample.kind is CellKind.NUMBER for sample in samples.values())
    if numeric_count == 2 and len(integers) == 1 and not ranks[integers[0]] and not requested:
        ranks[integers[0]] = -1
    rows = np.flatnonzero(~np.isnat(times.local))
    instants = times.continuous[rows]

    def is_reading(index: int) -> bool:
        """Return whether a column with a name such as "meter" or "turbine" holds readings rather than identifiers."""
        distinct_instants, first_rows = np.unique(instants, return_index=True)
        values = parse_numbers(raw_table.columns[index], ".").values[rows[first_rows]]
        return len(distinct_instants) > 0.9 * len(rows) and is_measurement_or_counter(values)

    tag_candidates = requested or [
        index
        for index, sample in samples.items()
        if not _VALUE_NAME.fullmatch(name_keys[index])
        and (sample.kind is CellKind.WORD or (ranks[index] and index in integers and not is_reading(index)))
    ]
    if not tag_candidates:
        return None
    others = [index for index in samples if index not in tag_candidates]
    named_values = [index for index in others if _VALUE_NAME.fullmatch(name_keys[index])]
    value_indices = named_values or [index for index in others if _may_hold_readings(samples[index])]
    is_single = bool(named_values) or sum(samples[index].kind is CellKind.NUMBER for index in value_indices) == 1
    if not value_indices or (options.independent_rows and not is_single and not requested):
        return None

    encoded = {index: _encode_texts(raw_table.columns[index], rows) for index in tag_candidates}
    tag_indices = requested or _choose_tag_columns(encoded, ranks, instants, is_single)
    if not tag_indices:
        return None
    codes = np.zeros(len(rows), np.intp)
    for index in tag_indices:
        codes = _combine_codes(codes, encoded[index][0])
    if (codes.max() + 1) * len(value_indices) > MAX_COLUMNS:
        names = format_list(repr(raw_table.names[index]) for index in tag_indices)
        raise ValueError(f"the tags in {names} exceed the limit of {MAX_COLUMNS:,} sensors; see --tag")
    order = np.argsort(codes, kind="stable")
    groups = sorted(np.split(order, np.flatnonzero(np.diff(codes[order])) + 1), key=lambda group: group[0])
    columns = {index: raw_table.columns[index].combine_chunks() for index in value_indices}
    labels, parts = [], []
    for group in groups:
        tag = " ".join(filter(None, (encoded[index][1][encoded[index][0][group[0]]] for index in sorted(tag_indices))))
        cells = {index: pa.chunked_array([column.take(rows[group])]) for index, column in columns.items()}
        used = [index for index in cells if pc.any(pc.not_equal(to_text(cells[index]), "")).as_py()]
        # A historian has a value column per data type, of which each tag uses one.
        if is_single and len(used) > 1:
            used = [index for index in used if _has_digits(cells[index])] or used[:1]
        for index in (used or value_indices[:1]) if tag else []:
            labels.append(tag if is_single and len(used) < 2 else f"{tag} {raw_table.names[index]}")
            parts.append((index, rows[group], cells[index]))
    return [Series(name, *part, times) for name, part in zip(make_column_names(labels, 0), parts)], tag_indices


def _has_digits(cells: pa.ChunkedArray) -> bool:
    return pc.any(pc.match_substring_regex(to_text(cells), "[0-9]")).as_py()


def _rank_tag_name(key: str) -> int:
    patterns = (_GENERIC_TAG_NAME, _SITE_NAME, _TAG_NAME)
    return next((rank for rank, pattern in enumerate(patterns, 1) if pattern.fullmatch(key)), 0)


def _encode_texts(column: pa.ChunkedArray, rows: IndexArray) -> tuple[IndexArray, Sequence[str]]:
    encoded = pc.dictionary_encode(to_text(column).combine_chunks().take(rows))
    return encoded.indices.to_numpy().astype(np.intp), encoded.dictionary.to_pylist()


def _combine_codes(first: IndexArray, second: IndexArray) -> IndexArray:
    """Number the distinct pairs from zero."""
    return pc.dictionary_encode(first * (second.max() + 1) + second).indices.to_numpy().astype(np.intp)


def _choose_tag_columns(
    encoded: dict[int, tuple[IndexArray, Sequence[str]]], ranks: dict[int, int], instants: np.ndarray, is_single: bool
) -> list[int]:
    """Return the columns that identify a series; none if the table's labels only annotate one sequence of rows."""
    n_rows = len(instants)
    candidates: Collection[int] = [
        index for index, (_, labels) in encoded.items() if 2 <= len(labels) <= n_rows / (1 if ranks[index] > 1 else 2)
    ]
    if not candidates:
        return []
    row_codes = pc.dictionary_encode(instants.view(np.int64)).indices.to_numpy().astype(np.intp)
    time_count = row_codes.max() + 1
    is_daily = not np.any(instants > instants.astype("datetime64[D]"))
    steps = np.sign(np.diff(instants.view(np.int64)))
    is_restart = steps == (-1 if steps.sum() >= 0 else 1)
    chosen: list[int] = []
    tag_codes = np.zeros(n_rows, np.intp)
    for index in sorted(candidates, key=lambda index: (-ranks[index], -len(encoded[index][1]))):
        codes, is_named = encoded[index][0], ranks[index] > (0 if is_single else 1)
        new_rows, new_tags = _combine_codes(row_codes, codes), _combine_codes(tag_codes, codes)
        separates_rows = new_rows.max() - row_codes.max() > 0.2 * n_rows
        if ranks[index] < 0:
            is_tag = not chosen and not is_daily and time_count <= 0.6 * n_rows and new_rows.max() == n_rows - 1
        elif chosen:
            is_tag = separates_rows or (ranks[index] > 1 and new_tags.max() > tag_codes.max())
        else:
            is_change = codes[1:] != codes[:-1]
            overlaps = is_change.mean() > 0.3 or is_restart[is_change].mean() >= 0.5
            # Several shifts or batches share a date without being separate series.
            shares_times = separates_rows and time_count <= 0.6 * n_rows and (is_single or is_named or not is_daily)
            is_tag = shares_times or (is_named and is_single) or (overlaps and (is_named or is_single))
        if is_tag:
            chosen.append(index)
            row_codes, tag_codes = new_rows, new_tags
    # Rows that still share their tag and time are separate samples.
    return chosen if is_single or row_codes.max() >= 0.9 * (n_rows - 1) else []
