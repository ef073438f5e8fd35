"""Parse the time of each row of a stream, with the fields and rules that files use."""

import math
import re
from functools import lru_cache

from itnet.io import timestamps
from itnet.io.cells import TIMESTAMP_REGEX, YEARLESS_DATE, YEARLESS_REGEX, normalize_text, parse_number
from itnet.io.columns import select_columns
from itnet.io.layout import Row
from itnet.io.options import ReadOptions
from itnet.io.time_fields import FIELD_RANGES, ColumnSample, find_date_order, find_elapsed_unit, find_time_fields

_ISO_TIMESTAMP = re.compile(r"([0-9]{4}-[0-9]{2}-[0-9]{2})[T ]([0-9:.]{5,18})Z?")
_MIDNIGHT = re.compile(timestamps.MIDNIGHT)
_count_days = lru_cache(maxsize=64)(timestamps.count_days)


class RowTimeParser:
    """Finds the time fields in one row, among the columns `candidates`, and applies them to all later rows."""

    def __init__(self, names: list[str], row: Row, candidates: list[int], options: ReadOptions) -> None:
        requested = [] if options.time == ("none",) else select_columns(options.time, names, "--time")
        indices = [index for index in (requested if options.time else candidates) if index < len(row)]
        samples = {index: ColumnSample(names[index], [row[index].strip()]) for index in indices}
        self.fields = find_time_fields(samples, bool(requested), options.date_order)
        self.indices = sorted(self.fields.values())
        self._numeric_fields = {field: index for field, index in self.fields.items() if field in FIELD_RANGES}
        self._date_order = options.date_order or find_date_order(
            names[self.fields["date"]] if "date" in self.fields else ""
        )
        self._elapsed_unit = find_elapsed_unit(names[self.fields["elapsed"]]) if "elapsed" in self.fields else 0
        # The year or, without any date, the day that is assumed; it advances when the time wraps around.
        self._year, self._day = options.year or timestamps.LEAP_YEAR, 0
        self._has_year = True
        self._previous_seconds, self._previous_date = -math.inf, ""

    def continue_from(self, previous: RowTimeParser) -> None:
        """Keep what the rows before a repeated header have shown."""
        self._date_order = self._date_order or previous._date_order
        self._year, self._day, self._previous_seconds = previous._year, previous._day, previous._previous_seconds

    def parse_row(self, row: Row) -> float:
        """Return seconds since 1970, or NaN. Raise ValueError if the date's order is ambiguous."""
        seconds = self._compute_seconds(row)
        if not abs(seconds) < timestamps.MAX_SECONDS:
            return math.nan
        if self.fields.keys() == {"clock"}:
            if seconds < self._previous_seconds - timestamps.DAY_ROLLOVER_SECONDS:
                self._day, seconds = self._day + 1, seconds + 86_400
        elif not self._has_year and seconds < self._previous_seconds - timestamps.YEAR_ROLLOVER_SECONDS:
            self._year += 1
            seconds = self._compute_seconds(row)
        self._previous_seconds = seconds
        return seconds

    def _compute_seconds(self, row: Row) -> float:
        fields = self.fields
        values = {field: _parse_field(row[index], field) for field, index in self._numeric_fields.items()}
        if "date" in fields:
            seconds = self._parse_date(row[fields["date"]].strip())
        elif "elapsed" in fields:
            return _parse_value(row[fields["elapsed"]]) * self._elapsed_unit
        elif "serial" in fields:
            seconds = _parse_serial(row[fields["serial"]].strip())
        elif values:
            self._has_year = "year" in values
            seconds = 86_400 * float(_count_days(*map(values.get, ("year", "month", "day"), (self._year, 1, 1))))
        else:
            seconds = 86_400 * self._day
        if "clock" in fields:
            clock, utc_offset = timestamps.parse_clock(row[fields["clock"]].strip().lower() or "none")
            seconds += clock - utc_offset
        if values.get("minute") == 60:
            del values["minute"]
        return seconds + timestamps.sum_clock_fields(values) if values else seconds

    def _parse_date(self, text: str) -> float:
        if "clock" in self.fields:
            # Some logs give the date only on each day's first row.
            text = self._previous_date = _MIDNIGHT.sub("", text) or self._previous_date
        if match := _ISO_TIMESTAMP.fullmatch(text):
            return 86_400 * timestamps.parse_date(match[1], "ymd") + timestamps.parse_clock(match[2])[0]
        text = " ".join((text if text.isascii() else normalize_text(text)).lower().split())
        if re.fullmatch(rf"(?:{YEARLESS_DATE})\.?", text):
            text += " 0:00"
        self._has_year = not YEARLESS_REGEX.fullmatch(text)
        if not self._has_year or text[:9].isdecimal():
            for pattern, replacement in timestamps.get_timestamp_rewrites(self._year):
                text = re.sub(pattern, replacement, text)
        if not (match := TIMESTAMP_REGEX.fullmatch(text)):
            return math.nan
        self._date_order = self._date_order or _infer_date_order(match["date"])
        clock, utc_offset = timestamps.parse_clock(match["clock"] or "")
        return 86_400 * timestamps.parse_date(match["date"], self._date_order or "dmy") + clock - utc_offset


@lru_cache(maxsize=64)
def _infer_date_order(date_text: str) -> str | None:
    return timestamps.infer_date_order([date_text], has_clock=False)


def _parse_value(text: str) -> float:
    return float(text) if text.isdecimal() and len(text) < 20 else parse_number(text.replace(",", "."), ".")


def _parse_field(text: str, field: str) -> float:
    value, (low, high) = _parse_value(text), FIELD_RANGES[field]
    return value if low <= value <= high else math.nan


def _parse_serial(text: str) -> float:
    count = _parse_value(text)
    unit = timestamps.find_serial_unit(count, count)
    decimal_count = len(text.replace(",", ".").partition(".")[2])
    return math.nan if unit is None else float(timestamps.convert_serials(count, unit, decimal_count))
