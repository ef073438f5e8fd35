"""Chooses and labels the ticks of an SVG chart's axes."""

import math
from typing import NamedTuple

import numpy as np

from itnet.plot.chart import DATE_LABELS, SECONDS_PER_DAY

# Each unit of DATE_LABELS: its NumPy code, its length in seconds, and the multiples of it that may separate ticks.
_DATE_UNITS = [
    ("Y", 31_556_952, (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 5000)),
    ("M", 2_629_746, (1, 2, 3, 6)),
    ("D", SECONDS_PER_DAY, (1, 2, 4, 7, 14)),
    ("h", 3600, (1, 2, 3, 6, 12)),
    ("m", 60, (1, 2, 5, 10, 15, 30)),
    ("s", 1, (1, 2, 5, 10, 15, 30)),
]
_DATE_RANGE = np.array(["0001-01-01", "9999-12-31"], "datetime64[s]").astype(float)


class Ticks(NamedTuple):
    positions: list[float]
    labels: list[str]
    context: str = ""  # what the labels leave out, such as the year


def select_number_ticks(low: float, high: float, max_count: int) -> Ticks:
    """Return the multiples of 1, 2 or 5 times a power of ten."""
    min_step = (high - low) / max_count
    power = 10.0 ** math.floor(math.log10(min_step))
    step = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= min_step)
    positions = [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]
    return Ticks(positions, [f"{position:.12g}" for position in positions])


def select_log_ticks(low: float, high: float, max_count: int) -> Ticks:
    """The limits and the positions are decimal logarithms."""
    exponents = range(math.ceil(low), math.floor(high) + 1, math.ceil((high - low) / max_count))
    return Ticks(list(exponents), [f"{10.0**exponent:g}" for exponent in exponents])


def select_date_ticks(low: float, high: float, max_count: int) -> Ticks:
    """The limits and the positions are days since 1970."""
    limits = np.clip([low * SECONDS_PER_DAY, high * SECONDS_PER_DAY], *_DATE_RANGE)
    steps = [(seconds * k, level, k) for level, (_, seconds, counts) in enumerate(_DATE_UNITS) for k in counts]
    _, level, count = min(step for step in steps if step[0] * max_count >= limits[1] - limits[0])
    unit = f"datetime64[{_DATE_UNITS[level][0]}]"
    first, last = limits.astype(np.int64).astype("datetime64[s]").astype(unit).astype(np.int64)
    moments = np.arange(first // count * count, last + 1, count).astype(unit).astype("datetime64[s]")
    moments = moments[(limits[0] <= moments.astype(float)) & (moments.astype(float) <= limits[1])]
    # A tick that starts the next larger unit, such as midnight, is labelled with that unit.
    is_start = (moments == moments.astype(f"datetime64[{_DATE_UNITS[level - 1][0]}]")) & (level > 0)
    labels = [
        moment.strftime(DATE_LABELS["zero_formats" if starts else "formats"][level])
        for moment, starts in zip(moments.tolist(), is_start)
    ]
    context = moments[-1].item().strftime(DATE_LABELS["offset_formats"][level]) if labels else ""
    return Ticks((moments.astype(float) / SECONDS_PER_DAY).tolist(), labels, context)
