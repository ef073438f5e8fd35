"""Parse the time columns of a table."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from itnet.io import timestamps
from itnet.io.cells import TIMESTAMP, YEARLESS_TIMESTAMP
from itnet.io.numbers import FloatArray, is_text, match_pattern, nullify_empty, parse_numbers, sample_column, to_text
from itnet.io.options import ReadOptions
from itnet.io.raw_table import RawTable
from itnet.io.time_fields import FIELD_RANGES, TimeFields, find_date_order, find_elapsed_unit
from itnet.io.timestamps import LEAP_YEAR, MAX_SECONDS, MIDNIGHT, DatetimeArray

_ORDER_NAMES = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}
_EPOCH = np.datetime64(0, "us")


@dataclass(frozen=True)
class ParsedTimes:
    """One timestamp per row, NaT if the row has none."""

    column_indices: list[int]
    # Local time as written, and the same instants at the UTC offset `utc_offset`, which is the first row's.
    local: DatetimeArray
    continuous: DatetimeArray
    note: str = ""
    utc_offset: np.timedelta64 | None = None
    # False if the source lacks a part of the date, so that `local` must not replace its cells.
    is_absolute: bool = True

    def take_rows(self, rows: Any) -> Self:
        return replace(self, local=self.local[rows], continuous=self.continuous[rows])


def parse_times(raw_table: RawTable, fields: TimeFields, options: ReadOptions) -> ParsedTimes:
    """Combine the columns in `fields` into timestamps."""
    name = raw_table.names[next(iter(fields.values()))]
    try:
        times = _combine_fields(raw_table, fields, options)
    except ValueError as error:
        raise ValueError(f"column {name!r}: {error}") from None
    times = replace(times, column_indices=sorted(fields.values()))
    _check_unparsed_rows(raw_table, fields, times)
    return times


def _combine_fields(raw_table: RawTable, fields: TimeFields, options: ReadOptions) -> ParsedTimes:
    columns = {field: raw_table.columns[index] for field, index in fields.items()}
    if "elapsed" in fields:
        unit = find_elapsed_unit(raw_table.names[fields["elapsed"]])
        local = _EPOCH + _to_timedelta(_parse_values(columns["elapsed"]) * unit)
        return ParsedTimes([], local, local, "counted from 1970-01-01", is_absolute=False)
    values = {field: _parse_field(column, field) for field, column in columns.items() if field in FIELD_RANGES}
    if "minute" in values and not np.any(values["minute"] < 60):
        del values["minute"]  # In weather files, minute 60 of hour 1 is 01:00.
    year = options.year or LEAP_YEAR
    if "date" in fields:
        order = options.date_order or find_date_order(raw_table.names[fields["date"]])
        times = _parse_dates(columns["date"], columns.get("clock"), order, year, has_clock=bool(values))
    else:
        if "serial" in fields:
            seconds = _parse_serials(columns["serial"])
        elif values:
            seconds = 86_400 * timestamps.count_days(*map(values.get, ("year", "month", "day"), (year, 1, 1)))
        else:
            seconds = np.zeros(raw_table.n_rows)
        seconds = seconds + (_parse_clocks(to_text(columns["clock"]), "x")[0] if "clock" in fields else 0)
        local = _EPOCH + _to_timedelta(seconds + np.zeros(raw_table.n_rows))
        times = ParsedTimes([], local, local, is_absolute="serial" in fields or "year" in fields)
    if values:
        times = _shift_times(times, _to_timedelta(timestamps.sum_clock_fields(values) + np.zeros(raw_table.n_rows)))
    if times.is_absolute:
        return times
    if set(fields) == {"clock"}:
        days = _count_rollovers(times.local, timestamps.DAY_ROLLOVER_SECONDS)
        return replace(_shift_times(times, days.astype("timedelta64[D]")), note="counted from 1970-01-01")
    return _assign_years(times, is_year_fixed=bool(options.year) or "day_of_year" in fields)


def _parse_values(column: pa.ChunkedArray) -> FloatArray:
    return parse_numbers(pc.replace_substring(column, ",", ".") if is_text(column) else column, ".").values


def _parse_field(column: pa.ChunkedArray, field: str) -> FloatArray:
    values, (low, high) = _parse_values(column), FIELD_RANGES[field]
    return np.where((low <= values) & (values <= high), values, np.nan)


def _parse_serials(column: pa.ChunkedArray) -> FloatArray:
    counts = _parse_values(column)
    median = np.median(counts[np.isfinite(counts)])
    unit = timestamps.find_serial_unit(median, median)
    if unit is None:
        raise ValueError(f"{median:g} is neither a spreadsheet day number nor a Unix time; see --time")
    fractions = pc.replace_substring_regex(to_text(sample_column(column)), "^[^.,]*[.,]?", "")
    counts = np.where((median / 4 < counts) & (counts < 4 * median), counts, np.nan)
    return timestamps.convert_serials(counts, unit, pc.max(pc.utf8_length(fractions)).as_py())


def _parse_dates(
    dates: pa.ChunkedArray, clocks: pa.ChunkedArray | None, order: str | None, year: int, has_clock: bool
) -> ParsedTimes:
    if clocks is not None:
        days, clocks = pc.replace_substring_regex(to_text(dates), MIDNIGHT, ""), to_text(clocks)
        # Some logs give the date only on each day's first row.
        is_implied = pc.and_(pc.equal(days, ""), pc.not_equal(clocks, ""))
        days = pc.if_else(is_implied, pc.fill_null_forward(nullify_empty(days)), days)
        # A row that has lost its time of day is not at midnight, unless the logger never writes midnight.
        if match_pattern(clocks, "0?0[:.]?00(?:[:.]?00)?").any():
            days = pc.if_else(pc.equal(clocks, ""), "", days)
        return _parse_text(pc.binary_join_element_wise(days, clocks, " "), order, year, has_clock)
    if not pa.types.is_timestamp(dates.type):
        return _parse_text(dates.cast(pa.string()), order, year, has_clock)
    dates = dates.cast(pa.timestamp("us", dates.type.tz), safe=False)
    instants, local = dates.to_numpy(), pc.local_timestamp(dates).to_numpy()
    first = np.argmax(~np.isnat(local))
    utc_offset = local[first] - instants[first]
    return ParsedTimes([], local, instants + utc_offset, utc_offset=utc_offset if dates.type.tz else None)


def _parse_text(text: pa.ChunkedArray, order: str | None, year: int, has_clock: bool) -> ParsedTimes:
    with suppress(pa.ArrowInvalid):
        local = nullify_empty(text).cast(pa.timestamp("us")).to_numpy()
        return ParsedTimes([], local, local)
    if pc.all(pc.ends_with(text, "Z")).as_py():
        with suppress(pa.ArrowInvalid):
            local = text.cast(pa.timestamp("ns", "UTC")).to_numpy().astype("datetime64[us]")
            return ParsedTimes([], local, local, utc_offset=np.timedelta64(0, "us"))
    text = pc.replace_substring_regex(pc.utf8_lower(to_text(pc.utf8_normalize(text, "NFKC"))), "  +", " ")
    sample = sample_column(text)
    if not match_pattern(sample, f"{TIMESTAMP}|.*:.*|[0-9]{{10,}}").any():
        # Dates with neither a year nor a time of day.
        text = pc.replace_substring_regex(text, "^(.*[0-9].*)$", r"\1 0:00")
        sample = sample_column(text)
    has_year = not match_pattern(sample, YEARLESS_TIMESTAMP).any()
    for pattern, replacement in timestamps.get_timestamp_rewrites(year):
        if match_pattern(sample, pattern).any():
            text = pc.replace_substring_regex(text, pattern, replacement)
    date_texts, clock_texts = pc.extract_regex(text, f"^{TIMESTAMP}$").flatten()
    # Each distinct date and time of day is parsed once.
    dates = pc.dictionary_encode(date_texts.fill_null("").combine_chunks())
    distinct_dates = dates.dictionary.to_pylist()
    seconds, utc_offsets = _parse_clocks(clock_texts.fill_null(""))
    order = order or timestamps.infer_date_order(distinct_dates, has_clock or bool(np.any(seconds > 0)))
    distinct_days = np.array([timestamps.parse_date(date_text, order or "dmy") for date_text in distinct_dates], float)
    local = _EPOCH + _to_timedelta(86_400 * distinct_days[dates.indices.to_numpy()]) + _to_timedelta(seconds)
    offsets = _to_timedelta(utc_offsets)
    first_offset = offsets[np.argmax(~np.isnat(local))]
    has_offset = match_pattern(sample, r".*:[0-9.,]+ ?(?:[ap]m ?)?(?:[-+][0-9:]+|z|utc.*|[a-z]{1,3}t.*)").any()
    note = _ORDER_NAMES.get(order or "", "")
    return ParsedTimes(
        [], local, local - (offsets - first_offset), note, first_offset if has_offset else None, has_year
    )


def _parse_clocks(text: pa.ChunkedArray, empty_as: str = "") -> FloatArray:
    """Return the seconds since midnight and the UTC offsets, as two rows."""
    clocks = pc.dictionary_encode(pc.utf8_lower(text).combine_chunks())
    distinct_clocks = np.array([timestamps.parse_clock(clock or empty_as) for clock in clocks.dictionary.to_pylist()])
    return distinct_clocks[clocks.indices.to_numpy()].T


def _to_timedelta(seconds: FloatArray) -> NDArray[np.timedelta64]:
    return np.round(np.where(np.abs(seconds) < MAX_SECONDS, seconds, np.nan) * 1e6).astype("timedelta64[us]")


def _shift_times(times: ParsedTimes, shifts: NDArray[np.timedelta64]) -> ParsedTimes:
    return replace(times, local=times.local + shifts, continuous=times.continuous + shifts)


def _count_rollovers(local: DatetimeArray, min_seconds: int) -> NDArray[np.int64]:
    """Return how often a cyclic time has wrapped around before each row, counted from the oldest row."""
    rows = np.flatnonzero(~np.isnat(local))
    steps = np.diff(local[rows]) / np.timedelta64(1, "s")
    direction = -1 if np.count_nonzero(steps < 0) > np.count_nonzero(steps > 0) else 1
    counts = np.zeros(len(local), np.int64)
    counts[rows[1:]] = direction * np.cumsum(direction * steps < -min_seconds)
    return counts - counts.min()


def _assign_years(times: ParsedTimes, is_year_fixed: bool) -> ParsedTimes:
    """Move times that were parsed in one year to consecutive years, in which February has the length that they show."""
    local, years = times.local, _count_rollovers(times.local, timestamps.YEAR_ROLLOVER_SECONDS)
    if not is_year_fixed:
        leap_day, next_day = np.datetime64(f"{LEAP_YEAR}-02-29", "us"), np.datetime64(f"{LEAP_YEAR}-03-01", "us")
        # 24:00 on February 28 equals `leap_day`.
        is_leap = ((leap_day < local) & (local < next_day)) | ((local == leap_day) & np.any(local == next_day))
        years = years - years[is_leap.argmax()] if is_leap.any() else years + 1
    months = local.astype("datetime64[M]")
    shifts = (months + (12 * years).astype("timedelta64[M]")).astype("datetime64[us]") - months.astype("datetime64[us]")
    note = ", ".join(filter(None, [times.note, "no year in the file: see --year"]))
    return replace(_shift_times(times, shifts), note=note)


def _check_unparsed_rows(raw_table: RawTable, fields: TimeFields, times: ParsedTimes) -> None:
    """Raise ValueError for a malformed time. Blanks and words indicate totals, notes and repeated headers."""
    rows = np.flatnonzero(np.isnat(times.local))
    if not rows.size:
        return
    parts: Sequence[pa.ChunkedArray] = [to_text(raw_table.columns[index].take(rows)) for index in fields.values()]
    pattern = r"[0-9]+[-/.:].*|[0-9]{8,}" if "date" in fields else r"[0-9]+(?:[.,:][0-9]*)*"
    is_malformed = match_pattern(parts[0], pattern)
    for part in parts[1:]:
        is_malformed = is_malformed & match_pattern(part, "[-0-9].*")
    for index in np.flatnonzero(is_malformed)[:1]:
        text = " ".join(part[index].as_py() for part in parts)
        raise ValueError(
            f"column {raw_table.names[next(iter(fields.values()))]!r}, data row {rows[index] + 1:,}: {text[:60]!r} is "
            "not a time; correct it, set --date-order, or read the rows in file order with --time none"
        )
