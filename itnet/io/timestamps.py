"""Parse the text of dates and times. Files and streams share these functions, which need only NumPy."""

import math
import re
from collections.abc import Mapping, Sequence
from datetime import date
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from itnet.io.cells import CLOCK_REGEX, MONTHS, YEARLESS_TIMESTAMP

type DatetimeArray = NDArray[np.datetime64]

# Times without a year are parsed in a leap year, in which every date exists.
LEAP_YEAR = 2000
# A time without a year that is this much earlier than the previous one is in the next year.
YEAR_ROLLOVER_SECONDS = 180 * 86_400
# The clock of a log without dates that goes back by more than daylight saving time does has passed midnight.
DAY_ROLLOVER_SECONDS = 3600
# The largest distance of a time from 1970, about that of the year 9999.
MAX_SECONDS = 2.5e11
MIDNIGHT = r"(?:[T ]0?0:00(?::00(?:\.0+)?)?)?$"
_EPOCH_ORDINAL = date(1970, 1, 1).toordinal()
_SPREADSHEET_EPOCH_DAYS = 25_569
# (minimum, maximum, seconds per unit) of spreadsheet days, and of Unix seconds, milli-, micro- and nanoseconds.
_SERIAL_RANGES = ((2e4, 8e4, 86_400), (3e8, 5e9, 1), (3e11, 5e12, 1e-3), (3e14, 5e15, 1e-6), (3e17, 5e18, 1e-9))
_SECONDS_PER_FIELD = {"hour": 3600, "minute": 60, "second": 1, "day_fraction": 86_400}


def get_timestamp_rewrites(year: int) -> tuple[tuple[str, str], ...]:
    """Return (pattern, replacement) pairs that add `year` where it is absent, and split YYYYMMDDhh[mm[ss]]."""
    return (
        (f"^{YEARLESS_TIMESTAMP}$", rf"\1/{year}\2"),
        (r"^([0-9]{8})([0-9]{2})$", r"\1 \2:00"),
        (r"^([0-9]{8})([0-9]{4}|[0-9]{6}(?:\.[0-9]+)?)$", r"\1 \2"),
    )


@lru_cache(maxsize=4096)
def parse_date(text: str, order: str) -> float:
    """Return days since 1970, or NaN. `order` applies only if `text` is ambiguous."""
    parts = re.findall("[0-9]+|[a-z]+", text)
    if len(parts) == 1:
        parts = [text[:4], text[4:6], text[6:]]
    if len(parts) != 3:
        return math.nan
    if parts[0].isalpha():
        order = "mdy"
    elif len(parts[0]) > 2:
        order = "ymd"
    elif parts[1].isalpha() and order == "mdy":
        order = "dmy"
    year, month, day = (parts[order.index(field)] for field in "ymd")
    try:
        century = 0 if len(year) == 4 else 1900 if int(year) >= 69 else 2000
        month_number = int(month) if month.isdigit() else MONTHS.index(month[:3]) + 1
        return date(century + int(year), month_number, int(day)).toordinal() - _EPOCH_ORDINAL
    except ValueError:
        return math.nan


@lru_cache(maxsize=4096)
def parse_clock(text: str) -> tuple[float, float]:
    """Return seconds since midnight (NaN if invalid) and the UTC offset in seconds."""
    match = CLOCK_REGEX.fullmatch(text or "0:00")
    if not match:
        return math.nan, 0.0
    hour, minute, second, offset_hours, offset_minutes = (int(part or 0) for part in match.group(1, 2, 3, 7, 8))
    if hour > 24 or minute > 59 or second > 60:
        return math.nan, 0.0
    if match[5]:
        hour = hour % 12 + 12 * (match[5] == "pm")
    utc_offset = (3600 * offset_hours + 60 * offset_minutes) * (-1 if match[6] == "-" else 1)
    return 3600 * hour + 60 * minute + second + float(f"0.{match[4] or 0}"), utc_offset


def find_serial_unit(minimum: float, maximum: float) -> float | None:
    """Return the seconds per unit of spreadsheet day numbers or Unix times in this range, or None."""
    return next((unit for lower, upper, unit in _SERIAL_RANGES if lower < minimum and maximum < upper), None)


def convert_serials(counts: Any, unit: float, decimal_count: int) -> Any:
    """Convert serial times (a float or an array), written with `decimal_count` decimals, to seconds since 1970."""
    if unit != 86_400:
        return counts * unit
    seconds = (counts - _SPREADSHEET_EPOCH_DAYS) * unit
    # A day number only approximates its time: take the coarsest resolution that its digits allow.
    tolerance = max(0.6 * unit * 10.0**-decimal_count, 5e-4)
    for ticks_per_second in (1, 10, 100, 1000):
        rounded = np.round(seconds * ticks_per_second) / ticks_per_second
        if not np.any(np.abs(rounded - seconds) > tolerance):
            break
    return rounded


def count_days(year: Any, month: Any, day: Any) -> Any:
    """Return the days since 1970 of floats or arrays; NaN if a field is NaN or the month has no such day."""
    year = np.where(year < 69, year + 2000, np.where(year < 100, year + 1900, year))
    months = 12 * (year - 1970) + month - 1
    starts = np.nan_to_num(months).astype(np.int64)
    first, end = ((starts + k).astype("datetime64[M]").astype("datetime64[D]").astype(np.int64) for k in (0, 1))
    return np.where(np.isfinite(months) & (day < end - first + 1), first + day - 1, np.nan)


def sum_clock_fields(values: Mapping[str, Any]) -> Any:
    """Return the seconds that the fields in `values` (floats or arrays) add to a date."""
    seconds = sum(values[field] * unit for field, unit in _SECONDS_PER_FIELD.items() if field in values)
    if "day_of_year" in values:
        seconds += 86_400 * (values["day_of_year"] - 1)
    if "hhmm" in values:
        seconds += values["hhmm"] // 100 * 3600 + values["hhmm"] % 100 * 60
    if "hhmmss" in values:
        seconds += values["hhmmss"] // 10_000 * 3600 + values["hhmmss"] // 100 % 100 * 60 + values["hhmmss"] % 100
    return seconds


def infer_date_order(dates: Sequence[str], has_clock: bool) -> str | None:
    """Return "dmy" or "mdy" for distinct `dates`, or None if both orders give the same days."""
    days_by_order = {order: [parse_date(text, order) for text in dates] for order in ("dmy", "mdy")}
    days = {order: sorted(filter(math.isfinite, parsed_days)) for order, parsed_days in days_by_order.items()}
    if len(days["dmy"]) != len(days["mdy"]):
        return max(days, key=lambda order: len(days[order]))
    differing = [
        text for text, day_first, month_first in zip(dates, *days_by_order.values()) if abs(day_first - month_first) > 0
    ]
    if not differing:
        return None
    if "." in differing[0]:
        return "dmy"
    # With times of day, prefer the order under which the dates are consecutive.
    consecutive_orders = [order for order in days if all(b - a <= 1 for a, b in pairwise(days[order]))]
    if has_clock and len(consecutive_orders) == 1:
        return consecutive_orders[0]
    raise ValueError(f"{differing[0]!r} could be day first or month first; pass --date-order dmy or --date-order mdy")


def format_timestamps(timestamps: DatetimeArray) -> list[str]:
    """Format timestamps at the coarsest resolution that represents them all exactly."""
    units = ("m", "s", "ms", "us")
    unit = next(unit for unit in units if np.all(timestamps == timestamps.astype(f"datetime64[{unit}]")))
    return [str(timestamp).replace("T", " ") for timestamp in timestamps.astype(f"datetime64[{unit}]")]
