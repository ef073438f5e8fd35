"""Mark the missing values of a series: words, sentinels and bad quality codes."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from itnet.io.cells import CellKind, classify_cell
from itnet.io.numbers import BoolArray, FloatArray, NumericColumn, count_texts, to_text
from itnet.io.options import ReadOptions
from itnet.io.parsed_table import CellFlag
from itnet.io.quality import Quality, interpret_codes
from itnet.io.roles import find_isolated_minimum, find_sentinels
from itnet.io.series import Series


@dataclass(frozen=True)
class QualityMasks:
    """The raw rows whose quality code marks the reading as missing, and those in which a gap must not be filled."""

    is_missing: BoolArray
    is_state: BoolArray


@dataclass(frozen=True)
class MissingCells:
    counts: Counter[str]
    # The declared and the detected sentinels that occur.
    sentinels: list[float]
    # A CellFlag for each cell.
    flags: NDArray[np.uint8]
    isolated_minimum: float | None


def read_quality_column(column: pa.ChunkedArray, name: str, options: ReadOptions) -> QualityMasks | None:
    """Return None if the meaning of the column's codes is unknown."""
    text = to_text(column)
    # A repeated header is not a code.
    counts = {code: count for code, count in count_texts(text).items() if code != name}
    qualities = interpret_codes(counts, name, options.good_quality)
    if qualities is None:
        return None
    missing = [code for code, quality in qualities.items() if quality is not Quality.IDLE]
    states = [code for code, quality in qualities.items() if quality is not Quality.BAD]
    return QualityMasks(_match_texts(text, missing), _match_texts(text, states))


def count_numeric_codes(column: pa.ChunkedArray, limit: int) -> int:
    """Return the count of distinct numbers in `column`, or more than `limit` if it has far more distinct cells."""
    codes = pc.unique(to_text(column))
    return sum(classify_cell(code) is CellKind.NUMBER for code in codes[: 20 * limit].to_pylist())


def mask_missing(
    series: Series, numeric: NumericColumn, quality: QualityMasks | None, options: ReadOptions, detects_sentinels: bool
) -> MissingCells:
    """Set the missing readings in `numeric.values` to NaN."""
    _check_words(series, numeric, options)
    values = numeric.values
    counts = Counter({repr(word): count for word, count in numeric.words.items()})
    counts["empty"] = int(np.count_nonzero(np.isnan(values))) - numeric.words.total()
    flags = np.zeros(len(values), np.uint8)
    if states := [word for word in numeric.words if not options.is_fillable(word)]:
        flags[_match_texts(to_text(series.cells), states)] = CellFlag.UNFILLABLE

    def mask_cells(is_missing: BoolArray, label: str) -> None:
        counts[label] += int(np.count_nonzero(is_missing))
        values[is_missing] = np.nan

    low, high = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
    sentinels = [value for value in options.sentinels if low <= value <= high]
    for value in sentinels:
        mask_cells(values == value, options.sentinels[value])
    if sentinels:
        low, high = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
    for value in find_sentinels(values, low, high) if detects_sentinels else []:
        flags[values == value] = CellFlag.SENTINEL
        mask_cells(values == value, f"{value:.7g}")
        sentinels.append(value)
    if quality:
        mask_cells(quality.is_missing[series.rows] & ~np.isnan(values), "of bad quality")
        flags[quality.is_state[series.rows] & np.isnan(values)] = CellFlag.UNFILLABLE
    return MissingCells(+counts, sentinels, flags, find_isolated_minimum(values) if detects_sentinels else None)


def mask_shared_minima(columns: list[FloatArray], missing: list[MissingCells]) -> list[str]:
    """Mask each isolated minimum that several `columns` share, updating `missing`; return a note for each value.

    It is probably an uncommon sentinel, so no model may learn from it. It may be a reading, so it stays unchanged.
    """
    column_counts = Counter(cells.isolated_minimum for cells in missing)
    shared = [value for value, count in column_counts.items() if value is not None and count > 1]
    for values, cells in zip(columns, missing, strict=True):
        if cells.isolated_minimum in shared:
            is_masked = values == cells.isolated_minimum
            values[is_masked], cells.flags[is_masked] = np.nan, CellFlag.UNFILLABLE
            cells.counts[f"{cells.isolated_minimum:.7g}"] += int(np.count_nonzero(is_masked))
    return [
        f"{value:.7g} may mark gaps, so it is neither used nor changed; fill it with --na-values {value:.7g}, "
        "or read it as a number with --keep-sentinels"
        for value in shared
    ]


def _match_texts(text: pa.ChunkedArray, texts: list[str]) -> BoolArray:
    return pc.is_in(text, pa.array(texts, pa.string())).to_numpy()


def _check_words(series: Series, numeric: NumericColumn, options: ReadOptions) -> None:
    """Raise ValueError for text such as "<0.5" or "12,5": treating it as missing would lose a reading."""
    for word in numeric.words:
        if not options.is_missing(word):
            row = series.rows[pc.index(to_text(series.cells), word).as_py()]
            mark, word = "comma" if numeric.decimal == "," else "point", word[:60]
            raise ValueError(
                f"column {series.name!r}, data row {row + 1:,}: {word!r} is not a number "
                f"with a decimal {mark}; correct it, mark it as missing with --na-values={word!r}, "
                "or exclude the column with --ignore"
            )
