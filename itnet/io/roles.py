"""Decide from a column's numbers whether it is a sensor, and which of them are sentinels."""

import re

import numpy as np
import pyarrow as pa

from itnet.io.cells import CellKind, classify_cell, is_time_name
from itnet.io.numbers import FloatArray, NumericColumn, find_long_integers
from itnet.io.options import ReadOptions
lazy from itcore.preprocessing.sentinels import KNOWN_SENTINELS

_SAMPLE_ROWS = 20_000
# These names suggest a label rather than a reading. The column's numbers decide.
_IDENTIFIER_NAME = re.compile(
    r"(?:.*[\W_])?(?:id|index|record|recno|row|run|serial)|.*(?-i:[a-z]I[Dd])|__index_level.*", re.I
)
_CATEGORY_NAME = re.compile(
    r"(?:batch|lot|sample|shift|label|class|year|month|week|weekday|day|doy|hour|minute)(?:[\W_]*(?:no|nr|number))?\W*"
    r"|(?:.*[\W_])?(?:quality|status|flag|code|source|qc)",
    re.I,
)
_SITE_NAME = re.compile(r"(?:stn|station|site|lat(?:itude)?|lon(?:gitude)?|elev(?:ation)?|altitude)(?:[\W_].*)?", re.I)
# Beside `KNOWN_SENTINELS`, a field filled with nines, and the codes of Campbell loggers and TMY files.
_SENTINEL_TEXT = re.compile(r"-?9{2,}(?:\.9+)?|-?9{4,}0+|-[67]999|-9900")
# Only this many distinct readings show that an extreme value is outside their range.
_MIN_DISTINCT_READINGS = 8


@np.errstate(invalid="ignore", over="ignore")
def is_sensor(name: str, cells: pa.ChunkedArray, numeric: NumericColumn, options: ReadOptions) -> bool:
    values, unknown_count = numeric.values, count_unknown_words(numeric, options)
    if not np.isfinite(values[:_SAMPLE_ROWS]).sum() > unknown_count and numeric.n_finite <= unknown_count:
        # A sensor that is mostly off has one or two words and many readings; a column of notes has the reverse.
        has_few_words = len(numeric.words) <= 3 and all(map(options.is_missing, numeric.words))
        if not has_few_words or len(np.unique(values)) <= _MIN_DISTINCT_READINGS:
            return False
    is_label = _IDENTIFIER_NAME.fullmatch(name) or (_CATEGORY_NAME.fullmatch(name) and not options.is_simulation)
    if is_label and not np.any(values % 1 > 0) and not _varies_like_a_measurement(values):
        return False
    if options.is_simulation:
        return len(values) < 5 or not np.all(np.diff(values) == 1)
    # No instrument resolves 16 digits: these are identifiers or counters.
    if 2 * np.count_nonzero(find_long_integers(cells, values)) > numeric.n_finite:
        return False
    if _SITE_NAME.fullmatch(name) and np.fmin.reduce(values) == np.fmax.reduce(values):
        return False
    # A constant step indicates a row counter or an elapsed time; 10% of the steps may be restarts.
    steps = np.diff(values[:_SAMPLE_ROWS])
    step = np.median(steps) if len(steps) >= 4 else 0
    if step > 0 and np.isclose(steps, step, 1e-6, 0).mean() >= 0.9:
        return False
    return not is_time_name(name) or _rises_and_falls(values)


def count_unknown_words(numeric: NumericColumn, options: ReadOptions) -> int:
    """Count the cells whose text is neither a status word nor in --na-values."""
    return sum(
        count
        for word, count in numeric.words.items()
        if word not in options.missing_markers and classify_cell(word) is not CellKind.STATUS
    )


def _rises_and_falls(values: FloatArray) -> bool:
    steps = np.diff(values[np.isfinite(values)][:_SAMPLE_ROWS])
    rise_count, fall_count = np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)
    return bool(min(rise_count, fall_count) > max(2, 0.2 * (rise_count + fall_count)))


def _varies_like_a_measurement(values: FloatArray) -> bool:
    """Return whether integers take many values and move smoothly both ways, unlike codes, counters and identifiers."""
    values = values[np.isfinite(values)][:_SAMPLE_ROWS]
    return (
        len(np.unique(values)) > _MIN_DISTINCT_READINGS
        and _rises_and_falls(values)
        and bool(np.var(np.diff(values)) < np.var(values))
    )


def is_measurement_or_counter(values: FloatArray) -> bool:
    """Return whether integers in time order move smoothly or only rise, unlike the tags of interleaved series."""
    values = values[np.isfinite(values)]
    is_counter = np.all(np.diff(values) >= 0) and len(np.unique(values)) > _MIN_DISTINCT_READINGS
    return bool(is_counter) or _varies_like_a_measurement(values)


def find_isolated_minimum(values: FloatArray) -> float | None:
    """Return the minimum if it is at most -99, and below all other readings by over half its size."""
    low = float(np.fmin.reduce(values))
    return low if low <= -99 and low / 2 < np.min(values, where=values > low, initial=np.inf) < np.inf else None


def is_sentinel_value(value: float) -> bool:
    """Return whether loggers commonly write `value` in place of a reading."""
    text = f"{value:.7g}" if abs(value) < 1e7 else f"{value:.0f}"
    return float(text) in KNOWN_SENTINELS or bool(_SENTINEL_TEXT.fullmatch(text))


def find_sentinels(values: FloatArray, low: float, high: float) -> list[float]:
    """Return the common sentinels that lie far outside the readings. `low` and `high` are the extreme values."""
    candidates: list[float] = []
    readings = values
    while extremes := [value for value in {min(low, 0.0), max(high, 0.0)} if is_sentinel_value(value)]:
        candidates += extremes
        readings = readings[~np.isin(readings, extremes) & ~np.isnan(readings)]
        if not readings.size:
            # A constant 99 or 999 may be a valve position or a pressure.
            return [value for value in candidates if not -999 < value < 9999]
        low, high = float(readings.min()), float(readings.max())
    if not candidates:
        return []
    has_range = len(np.unique(readings[:: max(1, len(readings) // _SAMPLE_ROWS)])) >= _MIN_DISTINCT_READINGS
    # A few spikes do not make a frequent sentinel a part of the range.
    if trim_count := min(int(np.isin(values, candidates).sum()) // 20, len(readings) // 100):
        low, high = np.partition(readings, [trim_count, -1 - trim_count])[[trim_count, -1 - trim_count]].tolist()
    distances = {value: max(low - value, value - high) for value in candidates}
    return [
        value
        for value, distance in distances.items()
        if distance > max(abs(value) / 2, 0 if value <= -999 else high - low) and (has_range or not -999 < value < 9999)
    ]
