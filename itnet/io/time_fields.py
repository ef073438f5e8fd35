"""Find the columns that together hold a row's time, from a sample of rows: one row, for a stream.

A field is "date" (a date or timestamp in any notation), "clock" (a time of day), "serial" (a spreadsheet day number or
a Unix time), "elapsed", or one of the numbers in `FIELD_RANGES`. A name proposes a field; the cells must confirm it.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from itnet.io.cells import (
    CLOCK_REGEX,
    YEARLESS_DATE,
    CellKind,
    classify_cell,
    is_time_name,
    make_name_key,
    parse_number,
)
from itnet.io.messages import format_list
from itnet.io.numbers import FloatArray
from itnet.io.timestamps import MIDNIGHT, count_days, find_serial_unit, parse_date, sum_clock_fields

# Field -> column index.
type TimeFields = dict[str, int]

# The leading rows of a sample are consecutive; the others are spread over the table.
HEAD_ROW_COUNT = 30
FIELD_RANGES = {
    "year": (0, 2200),
    "month": (1, 12),
    "day": (1, 31),
    "day_of_year": (1, 367),
    "hour": (0, 24),
    "minute": (0, 60),
    "second": (0, 61),
    "day_fraction": (0, 1),
    "hhmm": (0, 2400),
    "hhmmss": (0, 240_000),
}
_FIELD_NAMES = {
    "year": "y{1,4}|yr|year|jahr|année|año|anno",
    "month": "mm?|mo|mon|month|monat|mois|mes",
    "day": "dd?|dy|day|tag|jour|d[ií]a",
    "day_of_year": "doy|dayofyear|ddd|jday|jd|yday|julian(?:day)?|day(?:rtm)?",
    "hour": "hh?|hr|hour|stunde|heure|hora|time",
    "minute": "mm|mn|mi|min|minute",
    "second": "ss|sec|second|sekunde",
    "day_fraction": "time|zeit",
    "hhmm": "hhmm|hrmn|hrmin|hour[-/]?min(?:ute)?(?:rtm)?|hour|time|zeit",
    "hhmmss": "hhmmss|time|zeit",
}
# The orders in which unnamed columns are tried.
_CALENDAR_ORDERS = (
    ("year", "month", "day", "hour", "minute", "second"),
    ("year", "day_of_year", "hour", "minute", "second"),
    ("year", "day_of_year", "hhmm", "second"),
    ("year", "month", "day", "hhmm", "second"),
)
_ELAPSED_UNITS = {"[uµ]s": 1e-6, "ms|msec": 1e-3, "min(?:ute)?s?": 60, "h|(?:hr|hour)s?": 3600, "d|days?": 86_400}
_DATE_FIELDS = {"d": "day", "m": "month", "y": "year"}
# 18.00.00 has the shape of a date, but no month is 00 or above 12.
_DOTTED_CLOCK = re.compile(r"[0-2]?[0-9]\.(?:00|1[3-9]|[2-5][0-9])\.[0-5][0-9]")
_COMPACT_DATE = re.compile(r"((?:19|20)[0-9]{6})(?:(?:[01][0-9]|2[0-4])(?:[0-5][0-9]){0,2})?")
_MIDNIGHT = re.compile(f"[^:]*{MIDNIGHT}")
_TIME_WORD = re.compile(r"time|date|datum|zeit|stamp|epoch|yymmdd|(?:\b|_)ts?(?:\b|_)", re.IGNORECASE)
_KIND_SAMPLE_SIZE = 9


class ColumnSample:
    """A column's name, and the trimmed text of some of its cells."""

    def __init__(self, name: str, cells: Sequence[str]) -> None:
        self.name, self.cells = name, cells
        self.nonempty_cells = [cell for cell in cells if cell]

    @cached_property
    def kind(self) -> CellKind:
        cells = list(dict.fromkeys(self.nonempty_cells))
        kinds = [classify_cell(cell) for cell in cells[:: max(1, len(cells) // _KIND_SAMPLE_SIZE)]]
        kind = max(CellKind, key=kinds.count)
        return CellKind.CLOCK if kind is CellKind.DATE and any(map(_DOTTED_CLOCK.fullmatch, cells)) else kind

    @cached_property
    def values(self) -> FloatArray:
        return np.array([parse_number(cell.replace(",", "."), ".") for cell in self.cells])

    @cached_property
    def numbers(self) -> FloatArray:
        """The values of the cells that are numbers; empty unless most cells are."""
        return self.values[np.isfinite(self.values)] if self.kind is CellKind.NUMBER else np.empty(0)

    @property
    def is_monotonic(self) -> bool:
        steps = np.diff(self.numbers[:HEAD_ROW_COUNT])
        return bool(steps.any() and max(np.mean(steps >= 0), np.mean(steps <= 0)) >= 0.9)

    def has_field_name(self, field: str) -> bool:
        key = re.sub(r"(?<=.)(?:[(\[].*|utc|lst|gmt|local)$", "", make_name_key(self.name))
        return bool(re.fullmatch(_FIELD_NAMES[field], key))

    def fits_field(self, field: str) -> bool:
        numbers, (low, high) = self.numbers, FIELD_RANGES[field]
        is_valid = (low <= numbers) & (numbers <= high)
        if field not in ("day_of_year", "hour", "second", "day_fraction"):
            is_valid &= numbers % 1 == 0
        if field == "year":
            is_valid &= (numbers < 100) | (numbers >= 1700)
        if field.startswith("hhmm"):
            is_valid &= numbers % 100 < 60
        if field == "day_fraction" and not np.any(numbers % 1):
            return False
        # In a stream's one row, only its leading zeros tell 0010 from ten o'clock.
        digit_count = max((len(cell) for cell in self.cells if cell.isdecimal()), default=0)
        if field in ("hour", "hhmm") and digit_count > len(str(high)):
            return False
        return bool(is_valid.size and is_valid.mean() >= 0.95)


type Samples = Mapping[int, ColumnSample]


def find_time_fields(samples: Samples, is_requested: bool = False, date_order: str | None = None) -> TimeFields:
    """Return the time fields among `samples`. If `is_requested`, use them all or raise ValueError."""
    fields = _find_date_fields(samples, is_requested)
    if not fields:
        fields = _find_calendar_fields(samples, is_requested)
    anchor = fields.get("date", fields.get("serial"))
    if fields and (anchor is None or not _has_time_of_day(samples[anchor])):
        fields |= _find_clock_fields(samples, fields, is_requested)
    if len(fields) < (len(samples) if is_requested else 1):
        fields = _find_unnamed_fields(samples, is_requested, date_order) or fields
    if is_requested and not fields and len(samples) == 1:
        ((index, sample),) = samples.items()
        if sample.kind is CellKind.CLOCK or sample.numbers.size:
            return {"clock" if sample.kind is CellKind.CLOCK else "elapsed": index}
    if is_requested and (unused := [sample.name for index, sample in samples.items() if index not in fields.values()]):
        cause = "is not a part of the time" if fields else "contains no parsable dates"
        raise ValueError(f"--time: column {format_list(map(repr, unused))} {cause}")
    return fields


def classify_time_column(sample: ColumnSample, is_requested: bool = False) -> str | None:
    """Return "date" or "serial" if the column can hold a time by itself, and otherwise None."""
    if sample.kind is not CellKind.NUMBER:
        return "date" if sample.kind is CellKind.DATE else None
    is_named = is_requested or bool(_TIME_WORD.search(sample.name)) or is_time_name(sample.name)
    if not (is_named or sample.nonempty_cells[-1].isdecimal()):
        return None
    numeric_cells = [cell for cell in sample.nonempty_cells if cell[0].isdigit()]
    if numeric_cells and all(map(_is_compact_date, numeric_cells)):
        # Twelve digits that form a valid time in every row are no coincidence; eight may be a meter reading.
        is_certain = len(numeric_cells[0]) >= 12 or (len(numeric_cells) >= HEAD_ROW_COUNT and sample.is_monotonic)
        if is_named or is_certain:
            return "date"
    if not sample.numbers.size or not (is_named or _is_regular_unix_time(sample)):
        return None
    unit = find_serial_unit(sample.numbers.min(), sample.numbers.max())
    if unit == 86_400 and not (is_requested or is_time_name(sample.name) or sample.is_monotonic):
        return None
    # In a single row, a spreadsheet day number is indistinguishable from elapsed seconds.
    return "serial" if unit and (is_requested or unit <= 1 or len(sample.cells) > 1) else None


def find_elapsed_unit(name: str) -> float:
    """Return the seconds per unit that a name such as "t (min)" states; 1 by default."""
    words = re.findall("[a-zµ]+", name.lower())
    return next(
        (unit for pattern, unit in _ELAPSED_UNITS.items() if any(re.fullmatch(pattern, word) for word in words)), 1
    )


def find_date_order(name: str) -> str | None:
    """Return the date order that a name such as "Date (MM/DD/YYYY)" states."""
    match = re.search(r"(dd|mm)[-/.](dd|mm)[-/.]yy", name.lower())
    return {("dd", "mm"): "dmy", ("mm", "dd"): "mdy"}.get((match[1], match[2])) if match else None


def _is_regular_unix_time(sample: ColumnSample) -> bool:
    """Return whether the numbers advance in equal steps within the Unix times of 2001 to 2039, as no totalizer does."""
    steps = np.diff(sample.numbers[:HEAD_ROW_COUNT])
    is_recent = any(1e9 < sample.numbers[0] / scale < 2.2e9 for scale in (1, 1e3, 1e6, 1e9))
    return is_recent and len(steps) >= 10 and bool(np.median(steps) > 0 and np.mean(steps == np.median(steps)) >= 0.8)


def _is_compact_date(text: str) -> bool:
    match = _COMPACT_DATE.fullmatch(text)
    return match is not None and not np.isnan(parse_date(match[1], "ymd"))


def _has_time_of_day(sample: ColumnSample) -> bool:
    if sample.kind is CellKind.NUMBER:
        # Day numbers and YYYYMMDD are below 1e8; Unix times and YYYYMMDDhh are above.
        return bool(np.any(sample.numbers % 1) or np.any(sample.numbers > 1e8))
    return not all(_MIDNIGHT.fullmatch(cell) for cell in sample.nonempty_cells if any(map(str.isdigit, cell)))


def _find_date_fields(samples: Samples, is_requested: bool) -> TimeFields:
    """Return a date or serial column, and the column of times of day that completes it."""
    roles = {index: classify_time_column(sample, is_requested) for index, sample in samples.items()}
    dates = [index for index, role in roles.items() if role == "date"]
    clocks = [index for index, sample in samples.items() if sample.kind is CellKind.CLOCK]
    # 18.10.10 is both a date and a time of day.
    dotted = [
        index
        for index in dates
        if samples[index].kind is CellKind.DATE and all(map(CLOCK_REGEX.fullmatch, samples[index].nonempty_cells))
    ][-1:]
    if len(dates) > 1 and not clocks:
        dates, clocks = [index for index in dates if index not in dotted], dotted
    if not dates:
        dates = [
            index
            for index, sample in samples.items()
            if (clocks or is_requested or is_time_name(sample.name)) and _is_yearless_date(sample)
        ]
    # A name such as "Run time" suggests a time only in the first column.
    serials = [
        index
        for index, role in roles.items()
        if role == "serial" and (is_requested or index == 0 or is_time_name(samples[index].name))
    ]
    candidates = []
    for index in dates or serials:
        fields = {"date" if dates else "serial": index}
        if clocks and not _has_time_of_day(samples[index]):
            fields["clock"] = min(clocks, key=lambda clock: abs(clock - index - 0.1))
        candidates.append((len(set(zip(*(samples[column].cells for column in fields.values())))), fields))
    # Skip a column such as the start of the queried period, which hardly varies.
    return next((fields for count, fields in candidates if 2 * count > max(count for count, _ in candidates)), {})


def _is_yearless_date(sample: ColumnSample) -> bool:
    cells = sample.nonempty_cells
    return sample.kind is CellKind.WORD and all(
        re.fullmatch(rf"(?:{YEARLESS_DATE})\.?", cell.lower()) for cell in cells
    )


def _match_field(samples: Samples, field: str, used: TimeFields, indices: Sequence[int]) -> TimeFields:
    for index in indices:
        sample = samples.get(index)
        if sample and index not in used.values() and sample.has_field_name(field) and sample.fits_field(field):
            return {field: index}
    return {}


def _find_calendar_fields(samples: Samples, is_requested: bool) -> TimeFields:
    indices = [index for index, sample in samples.items() if sample.kind is CellKind.NUMBER]
    year = _match_field(samples, "year", {}, indices)
    month = _match_field(samples, "month", year, indices)
    day = _match_field(samples, "day", year | month, indices) if month else {}
    if is_requested and year and month and len(samples) == 2:
        return year | month
    fields = year | (month | day if day else _match_field(samples, "day_of_year", year, indices))
    if len(fields) == len(year):
        return {}
    # Without a year, "Day" may count the days of an experiment, and one-letter names may be anything.
    is_weak = not year or any(len(samples[index].name) == 1 for index in fields.values())
    return fields if is_requested or not is_weak or _find_clock_fields(samples, fields, False) else {}


def _find_clock_fields(samples: Samples, used: TimeFields, is_requested: bool) -> TimeFields:
    """Return the fields that add a time of day to the date in `used`."""
    if "clock" in used:
        return {}
    others = [index for index in samples if index not in used.values()]
    for index in others:
        if samples[index].kind is CellKind.CLOCK:
            return {"clock": index}
    # A sensor may be named H or Time, so other names than "hour" count only beside the date.
    nearby = [
        index
        for index in others
        if is_requested
        or make_name_key(samples[index].name) == "hour"
        or min(abs(index - k) for k in used.values()) == 1
    ]
    nearby = [index for index in nearby if len(samples[index].name) > 1 or not np.any(samples[index].numbers % 1)]
    # In a stream's first row, 10 under "Time" is more often 00:10 than ten o'clock.
    is_hhmm_first = any(len(samples[index].cells) == 1 and is_time_name(samples[index].name) for index in nearby)
    for field in ("day_fraction", *(("hhmm", "hour") if is_hhmm_first else ("hour", "hhmm")), "hhmmss"):
        if fields := _match_field(samples, field, used, nearby):
            break
    else:
        # A column that --time names is accepted under any name.
        choices = ({field: index} for index in others[:1] for field in ("hour", "hhmm", "hhmmss"))
        fitting = (choice for choice in choices if samples[others[0]].fits_field(*choice))
        fields = next(fitting, {}) if is_requested else {}
    for previous, field in (("hour", "minute"), ("minute", "second"), ("hhmm", "second")):
        if previous in fields:
            fields |= _match_field(samples, field, used | fields, others if is_requested else [fields[previous] + 1])
    return fields


def _find_unnamed_fields(samples: Samples, is_requested: bool, date_order: str | None) -> TimeFields:
    """Return adjacent calendar columns whose names say nothing, if their times advance in even steps."""
    indices, orders = list(samples), [*_CALENDAR_ORDERS]
    if date_order in ("dmy", "mdy"):
        orders.insert(0, (*(_DATE_FIELDS[letter] for letter in date_order), "hour", "minute", "second"))
    fitting: list[TimeFields] = []
    for start in range(1 if is_requested else 3):
        for order in orders:
            fields: TimeFields = {}
            for field, index in zip(order, indices[start:]):
                sample = samples[index]
                if not sample.fits_field(field) or (field == "year" and not is_requested and sample.numbers[0] < 1700):
                    break
                fields[field] = index
                is_complete = "year" in fields and ("day" in fields or "day_of_year" in fields)
                if is_complete and (not is_requested or len(fields) == len(indices)):
                    fitting.append(dict(fields))
    regular = [fields for fields in fitting if _has_even_steps(samples, fields)]
    if not regular:
        return fitting[0] if fitting and is_requested else {}
    # Hourly records often have a constant minute.
    fields = regular[0]
    with_minute = fields | {"minute": fields.get("hour", -2) + 1}
    return with_minute if with_minute in regular and not np.ptp(samples[with_minute["minute"]].numbers) else fields


def _has_even_steps(samples: Samples, fields: TimeFields) -> bool:
    values = {field: samples[index].values[:HEAD_ROW_COUNT] for field, index in fields.items()}
    values = {field: np.clip(column, *FIELD_RANGES[field]) for field, column in values.items()}
    days = count_days(values["year"], values.get("month", 1), values.get("day", 1))
    steps = np.diff(86_400 * days + sum_clock_fields(values))
    steps = steps[np.isfinite(steps)]
    return len(steps) >= 4 and np.median(steps) != 0 and bool(np.mean(steps == np.median(steps)) >= 0.8)
