"""Parse numeric columns, and format estimates in their column's notation."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from itnet.io import cells
from itnet.io.cells import NUMBER, PLAIN_NUMBER

type FloatArray = NDArray[np.float64]
type BoolArray = NDArray[np.bool_]
type IndexArray = NDArray[np.intp]

_SAMPLE_CELLS = 2_000
_SAMPLE_CHUNKS = 16
_UNAMBIGUOUS_POINT = r"-?[0-9]+\.(?:[0-9]{1,2}|[0-9]{4,})|-?0\.[0-9]+"


@dataclass
class NumericColumn:
    """A parsed column: its values (NaN if missing), its notation, and its non-numeric cells."""

    values: FloatArray
    decimal: str = "."
    unit: str = ""
    # Occurrences of each non-numeric, non-blank text.
    words: Counter[str] = field(default_factory=Counter)

    @property
    def n_finite(self) -> int:
        return int(np.count_nonzero(np.isfinite(self.values)))


def is_text(column: pa.ChunkedArray) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def is_numeric(column: pa.ChunkedArray) -> bool:
    data_type = column.type
    return pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_decimal(data_type)


def match_pattern(text: pa.ChunkedArray, pattern: str) -> BoolArray:
    return pc.match_substring_regex(text, f"^(?:{pattern})$").fill_null(False).to_numpy()


def find_long_integers(column: pa.ChunkedArray, values: FloatArray) -> BoolArray:
    """Return which cells are written as integers of 2^53 or more, which their parsed `values` may round."""
    is_long = np.abs(values) >= 2**53
    if pa.types.is_floating(column.type):
        return np.zeros_like(is_long)
    return is_long & match_pattern(to_text(column), r"[-+]?[0-9]+(?:[.,]0*)?") if is_long.any() else is_long


def sample_column(column: pa.ChunkedArray, size: int = _SAMPLE_CELLS) -> pa.ChunkedArray:
    """Return about `size` evenly spaced cells."""
    if len(column) <= size:
        return column
    chunks = column.chunks[:: max(1, column.num_chunks // _SAMPLE_CHUNKS)]
    step = max(1, sum(map(len, chunks)) // size)
    return pa.chunked_array([pa.concat_arrays([chunk.take(np.arange(0, len(chunk), step)) for chunk in chunks])])


def to_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the cells as trimmed text, which is empty for null."""
    return pc.utf8_trim_whitespace(column.cast(pa.string())).fill_null("")


def nullify_empty(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `text` with null in place of the empty string, without copying its characters."""
    chunks = []
    for chunk in text.chunks:
        if chunk.null_count or chunk.offset or chunk.type != pa.string() or not len(chunk):
            chunks.append(pc.if_else(pc.equal(chunk, ""), None, chunk))
        else:
            offsets = np.frombuffer(chunk.buffers()[1], np.int32, len(chunk) + 1)
            validity = pa.py_buffer(np.packbits(offsets[1:] != offsets[:-1], bitorder="little"))
            chunks.append(pa.Array.from_buffers(chunk.type, len(chunk), [validity, *chunk.buffers()[1:]]))
    return pa.chunked_array(chunks, text.type)


def strip_suffix(text: pa.ChunkedArray, suffix: str) -> pa.ChunkedArray:
    return pc.if_else(pc.ends_with(text, suffix), pc.utf8_slice_codeunits(text, 0, -len(suffix)), text)


def count_texts(text: pa.ChunkedArray) -> Counter[str]:
    counts = pc.value_counts(text)
    return Counter(dict(zip(counts.field(0).to_pylist(), counts.field(1).to_pylist(), strict=True)))


def _sample_nonempty(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return a sample of the cells that has enough non-empty ones, even if the column is sparse."""
    sample = nullify_empty(sample_column(text)).drop_null()
    return sample if 4 * len(sample) > _SAMPLE_CELLS else sample_column(nullify_empty(text).drop_null())


def normalize_column(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Apply `cells.normalize_text` to a column."""
    text = pc.utf8_trim(pc.utf8_normalize(text, "NFKC"), " \t\r\n\0")
    for pattern, normalized in cells.NUMBER_REWRITES:
        text = pc.replace_substring_regex(text, pattern, normalized)
    return text


def infer_column_decimal(column: pa.ChunkedArray) -> str | None:
    """Apply `cells.infer_decimal_mark` to a sample of `column`."""
    text = _sample_nonempty(column)
    # Fast path for the usual case.
    has_commas = pc.any(pc.match_substring(text, ",")).as_py()
    if not has_commas and match_pattern(text, _UNAMBIGUOUS_POINT).any():
        return "."
    return cells.infer_decimal_mark(text.to_pylist())


def resolve_ambiguous_decimal(column: pa.ChunkedArray, file_marks: set[str], separator: str | None) -> str:
    """Choose the mark for cells such as 12 or 1,234, given the marks `file_marks` of the other columns."""
    text = normalize_column(_sample_nonempty(column))
    for mark in ",.":
        is_marked = match_pattern(text, rf"[-+]?[0-9]+[{mark}][0-9]{{3}}")
        if not is_marked.any():
            continue
        # 987 beside 1,234 suggests thousands; 2 beside 1,234 suggests decimals.
        integers = np.abs(_cast_to_float(text.filter(match_pattern(text, "[-+]?[0-9]{1,3}"))))
        marked = np.abs(_cast_to_float(pc.replace_substring(text.filter(is_marked), ",", ".")))
        suggests_thousands = integers.size > 0 and np.median(integers) > 30 * np.median(marked)
        other_mark = "," if mark == "." else "."
        if file_marks == {other_mark}:
            return other_mark
        is_plausible = mark in file_marks or (not file_marks and (mark == "." or separator == ";"))
        if is_plausible and not suggests_thousands:
            return mark
        example = text.filter(is_marked)[0].as_py()
        raise ValueError(
            f"{example!r} could have a decimal mark or a thousands mark; pass --decimal point or --decimal comma"
        )
    return "," if file_marks == {","} else "."


def parse_numbers(column: pa.ChunkedArray, decimal: str, out: FloatArray | None = None) -> NumericColumn:
    """Parse a column of text or numbers; the result's `values` is `out`, if given."""
    values = np.empty(len(column)) if out is None else out
    if not is_text(column):
        return NumericColumn(_cast_to_float(column, values))
    column = nullify_empty(column)
    if decimal == ".":
        with suppress(pa.ArrowInvalid):
            return NumericColumn(_cast_to_float(column, values))
    values[:] = np.nan
    is_nonempty, text = column.is_valid().to_numpy(), column.drop_null()
    is_plain = match_pattern(text, PLAIN_NUMBER[decimal])
    rows = np.flatnonzero(is_nonempty)
    values[rows[is_plain]] = _cast_with_decimal(text.filter(is_plain), decimal)
    parsed = NumericColumn(values, decimal)
    if not is_plain.all():
        _parse_formatted(text.filter(~is_plain), rows[~is_plain], parsed)
    return parsed


def _parse_formatted(text: pa.ChunkedArray, rows: NDArray[np.intp], parsed: NumericColumn) -> None:
    """Parse padded, grouped, signed and unit-suffixed numbers into `parsed`, and count the remaining text."""
    normalized = normalize_column(text)
    if not parsed.n_finite:
        parsed.unit = _find_common_unit(normalized, parsed.decimal)
        if parsed.unit:
            normalized = strip_suffix(normalized, parsed.unit)
    is_number = match_pattern(normalized, NUMBER[parsed.decimal])
    digits = pc.replace_substring_regex(normalized.filter(is_number), cells.THOUSANDS_SEPARATORS[parsed.decimal], "")
    parsed.values[rows[is_number]] = _cast_with_decimal(digits, parsed.decimal)
    parsed.words = count_texts(to_text(text.filter(~is_number)))
    del parsed.words[""]


def _find_common_unit(text: pa.ChunkedArray, decimal: str) -> str:
    """Return the unit that follows every number, as in 45%, or ""."""
    pattern = re.compile(f"{NUMBER[decimal]}({cells.UNIT})?")
    matches = filter(None, map(pattern.fullmatch, sample_column(text, 100).to_pylist()))
    units = {match[1] or "" for match in matches}
    return units.pop() if len(units) == 1 else ""


def _cast_with_decimal(text: pa.ChunkedArray, decimal: str) -> FloatArray:
    return _cast_to_float(text if decimal == "." else pc.replace_substring(text, ",", "."))


def _cast_to_float(column: pa.ChunkedArray, out: FloatArray | None = None) -> FloatArray:
    """Convert chunk by chunk, so that Arrow's intermediate arrays stay in the cache."""
    values, start = np.empty(len(column)) if out is None else out, 0
    options = pc.CastOptions.unsafe(pa.float64())
    for chunk in column.chunks:
        values[start : start + len(chunk)] = pc.call_function("cast", [chunk], options).to_numpy(zero_copy_only=False)
        start += len(chunk)
    return values


def round_to_resolution(estimates: FloatArray, readings: FloatArray) -> FloatArray:
    """Round `estimates` to the decimals of `readings`, at most about six significant digits of their range."""
    return np.round(estimates, _infer_decimal_count(readings)) if estimates.size else estimates


def _infer_decimal_count(readings: FloatArray) -> int:
    sample = readings[:: max(1, len(readings) // _SAMPLE_CELLS)]
    if np.count_nonzero(np.isfinite(sample)) < 100:
        sample = readings
    sample = sample[np.isfinite(sample)]
    if not sample.size:
        return 6
    low, high = np.percentile(sample, [10, 90])
    value_range = high - low or np.ptp(sample) or abs(high) or 1.0
    max_decimals = max(0, 5 - int(np.floor(np.log10(value_range))))
    exact_counts = (n for n in range(max_decimals) if np.allclose(sample.round(n), sample, 1e-7, 0))
    # Fewer than 20 readings, or a constant, do not determine the resolution.
    return next(exact_counts, max_decimals) if len(sample) >= 20 and np.ptp(sample) else max_decimals


def format_numbers(values: FloatArray | pa.ChunkedArray, decimal: str = ".", unit: str = "") -> pa.ChunkedArray:
    """Format numbers as their shortest round-trip text; a missing value is the empty string."""
    if isinstance(values, np.ndarray):
        values = pa.chunked_array([values + 0])
    text = pc.if_else(pc.is_null(values, nan_is_null=True), None, values.cast(pa.string()))
    if decimal != ".":
        text = pc.replace_substring(text, ".", decimal)
    if unit:
        text = pc.binary_join_element_wise(text, unit, "")
    return text.fill_null("")
