"""Parse a stream one line at a time: delimited text, with or without a header, or JSON lines."""

import io
import json
import math
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from itnet.io.cells import CellKind, classify_cell, infer_decimal_mark, is_time_name, parse_number, strip_unit
from itnet.io.columns import match_names
from itnet.io.layout import (
    MAX_PREAMBLE_ROWS,
    SEPARATORS,
    Row,
    RowProfile,
    find_separator,
    is_station_row,
    is_status_row,
    label_clock_column,
    make_column_names,
    split_line,
    strip_comment_mark,
    take_cells,
)
from itnet.io.messages import format_count, format_list
from itnet.io.options import ReadOptions
from itnet.io.quality import Quality, find_quality_columns, interpret_codes
from itnet.io.stream_times import RowTimeParser
from itnet.io.time_fields import ColumnSample

MAX_LINE_CHARACTERS = 1_000_000
# With decimal commas a point separates thousands, so it is mapped to a character that float() rejects.
_COMMA_TO_POINT = str.maketrans(",.", ".?")
_KEEP_ALIVE_WORD = r"keep[-_ ]?alive|heart[-_ ]?beat|ping|pong"
# Blank lines, the comments and fields of server-sent events, empty JSON, and the usual words.
_KEEP_ALIVE = re.compile(
    rf'[\s\0.]*|:.*|(?:event|id|retry):.*|\{{\s*\}}|\[\s*\]|(?:\{{"\w+")?\W*(?:{_KEEP_ALIVE_WORD})\W*', re.IGNORECASE
)
_JSON_START = re.compile(r'\s*(?:\{|\[\s*(?:[-0-9"]|null|NaN))')
_JSON_END = re.compile(r'":[^:]*\}\s*$')
_MAX_CACHED_LAYOUTS = 64
_MAX_QUALITY_CODES = 256
_RETAINED_PREAMBLE_LINES = 50


class InvalidLineError(ValueError):
    """One line cannot be parsed; the stream can continue."""


class StreamRecord(NamedTuple):
    values: list[float]
    # The sensors whose cell is a status word, such as OFF, that no estimate may replace.
    unfillable: Sequence[int] = ()
    time_text: str | None = None
    # Microseconds since 1970.
    time: int | None = None


class _Columns(NamedTuple):
    """Where the rows of one layout have the sensors (None if absent), the time and the quality codes."""

    sensor_indices: list[int | None]
    time_parser: RowTimeParser
    # (column index, column name, sensor index, the codes seen so far with their meaning)
    quality_columns: list[tuple[int, str, int, dict[str, Quality | None]]]


def split_lines(texts: Iterable[str]) -> Iterator[list[str]]:
    """Yield the complete lines in each piece of text. A line is cut just after `MAX_LINE_CHARACTERS`."""
    translator, pending = io.IncrementalNewlineDecoder(None, translate=True), ""
    for text in texts:
        lines = translator.decode(text).split("\n")
        lines[0] = pending + lines[0]
        pending = lines.pop()[: MAX_LINE_CHARACTERS + 1]
        if lines:
            yield lines
    if pending:
        yield [pending]


class StreamReader:
    """Detects the layout from the first lines, without lookahead, and follows a header that comes later."""

    def __init__(self, sensor_names: Sequence[str] | None, n_sensors: int, options: ReadOptions) -> None:
        self._sensor_names, self._n_sensors, self._options = sensor_names or [], n_sensors, options
        self._separator, self._decimal = options.separator, options.decimal
        self._sentinels = set(options.sentinels)
        self._preamble: deque[str] = deque(maxlen=_RETAINED_PREAMBLE_LINES)
        self._preamble_length = self._width = self._min_width = 0
        self._header: Row = []
        self._sensor_indices: list[int | None] = []
        # None until the first row of data after each header.
        self._columns: _Columns | None = None
        self._json_columns: dict[tuple[str, ...], _Columns] = {}
        self._time_parser: RowTimeParser | None = None
        self._is_json = False

    def parse_line(self, line: str) -> StreamRecord | None:
        """Return the record on `line`, or None for a keep-alive, preamble, header or units line.

        Raise InvalidLineError if only this line is unreadable, and ValueError if the stream is.
        """
        if len(line) > MAX_LINE_CHARACTERS:
            raise InvalidLineError(f"the line exceeds the limit of {MAX_LINE_CHARACTERS:,} characters")
        line = line.lstrip("\ufeff").rstrip("\r\n")
        if not line[:1].isdigit():
            line = line.removeprefix("data:")
            if _KEEP_ALIVE.fullmatch(line.strip()):
                return None
        if not self._sensor_indices:
            if not self._options.separator and (
                self._is_json or _JSON_START.match(line) or _JSON_END.search(line[-80:])
            ):
                return None if line.startswith("#") else self._parse_json(line)
            if self._match_header(line) or not self._match_first_data_row(line):
                return None
        assert self._separator
        is_plain = '"' not in line and self._separator != " "
        row = line.split(self._separator) if is_plain else split_line(line, self._separator)
        if self._columns is None:
            return None if self._match_header(line) or self._is_metadata_row(row) else self._parse_row(row)
        if row == self._header:
            return None
        try:
            record = self._parse_row(row)
        except InvalidLineError:
            if self._skip_non_data_line(line, row):
                return None
            raise
        # Names without digits parse as status words.
        return None if len(record.unfillable) > 1 and self._skip_non_data_line(line, row) else record

    def _skip_non_data_line(self, line: str, row: Row) -> bool:
        is_blank = not "".join(row).strip()
        return is_blank or self._match_header(line) or line.startswith(("# ", "//")) or line in self._preamble

    def _match_header(self, line: str) -> bool:
        """Take the layout from `line` if it contains the sensor names; return whether it does."""
        is_repeat = bool(self._sensor_indices)
        for separator in [self._separator] if self._separator else SEPARATORS:
            row = strip_comment_mark(split_line(line, separator), 0)
            indices = match_names(self._sensor_names, make_column_names(row, len(row)))
            missing = [name for name, index in zip(self._sensor_names, indices) if index is None]
            if indices and (not missing or (is_repeat and 2 * len(missing) <= len(indices))):
                self._separator, self._header, self._sensor_indices, self._columns = separator, row, indices, None
                self._width = len(row)
                if missing:
                    raise InvalidLineError(f"the new header lacks {format_list(missing)}; they are gaps from here on")
                return True
        return False

    def _match_first_data_row(self, line: str) -> bool:
        """Take the layout from `line` if it is a data row, matching sensors by index; return whether it is."""
        separator = self._separator or find_separator([line])
        row = split_line(line, separator)
        kinds = [classify_cell(cell) for cell in row]
        is_text = kinds.count(CellKind.NUMBER) <= max(kinds.count(CellKind.WORD), self._n_sensors // 2)
        is_truncated = kinds[:2] == [CellKind.DATE, CellKind.NUMBER] and CellKind.WORD not in kinds
        if is_station_row(row) or line.startswith("# ") or (is_text and not is_truncated):
            self._preamble.append(line)
            self._preamble_length += not line.startswith("#")
            if self._preamble_length > MAX_PREAMBLE_ROWS:
                raise ValueError(f"the first {MAX_PREAMBLE_ROWS:,} lines contain neither the sensor names nor data")
            return False
        non_sensor_kinds = (CellKind.DATE, CellKind.CLOCK, CellKind.WORD)
        indices = [index for index, kind in enumerate(kinds) if kind not in non_sensor_kinds]
        while len(indices) > self._n_sensors and kinds[indices[-1]] is CellKind.EMPTY:
            indices.pop()
        if len(indices) >= self._n_sensors or not is_truncated:
            self._find_unmatched_header(row, separator)
        names = make_column_names(self._header, len(row))
        if len(indices) > self._n_sensors:
            time_indices = RowTimeParser(names, row, list(range(len(row))), self._options).indices
            indices = [index for index in indices if index not in time_indices]
        if len(indices) != self._n_sensors:
            raise InvalidLineError(f"{format_count(len(indices), 'reading')}; expected {self._n_sensors}")
        self._separator, self._sensor_indices, self._width = separator, [*indices], len(row)
        if self._header:
            # A model without names follows a later header by the names of this one.
            self._sensor_names = [names[index] for index in indices]
        return True

    def _find_unmatched_header(self, data_row: Row, separator: str) -> None:
        """Look for a header in the preamble; raise ValueError if there is one and it lacks a sensor name."""
        separators = [separator, *(other for other in SEPARATORS if other != " ")]
        rows = [max((split_line(line, other) for other in separators), key=len) for line in self._preamble]
        # A title that contains a separator is too narrow to be a header.
        rows = [row for row in rows if 2 * len(row) > self._n_sensors + 1]
        if (header_index := RowProfile([data_row]).find_header(rows)) is not None:
            self._header = strip_comment_mark(rows[header_index], len(data_row))
            indices = match_names(self._sensor_names, make_column_names(self._header, len(data_row)))
            if missing := [name for name, index in zip(self._sensor_names, indices) if index is None]:
                raise ValueError(f"the model requires columns that the input lacks: {format_list(missing)}")

    def _is_metadata_row(self, row: Row) -> bool:
        """Return whether a row above the data contains units, or numbers with a caption such as "High limit"."""
        kinds = [classify_cell(cell) for cell in row]
        sensor_kinds = take_cells(kinds, (index for index in self._sensor_indices if index is not None))
        has_caption = any(
            is_time_name(name) and kind is CellKind.WORD and not any(map(str.isdigit, cell[:5]))
            for name, kind, cell in zip(self._header, kinds, row)
        )
        is_numeric = sensor_kinds.count(CellKind.NUMBER) > sensor_kinds.count(CellKind.WORD)
        is_truncated = len(row) < self._width and row[0][:1].isdigit()
        if CellKind.DATE in kinds or is_truncated or is_status_row(row) or (is_numeric and not has_caption):
            return False
        self._preamble.append((self._separator or "").join(row))
        return True

    def _parse_json(self, line: str) -> StreamRecord | None:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InvalidLineError(f"not valid JSON: {error}") from None
        if isinstance(record, list):
            if len(record) != self._n_sensors:
                raise InvalidLineError(f"{format_count(len(record), 'reading')}; expected {self._n_sensors}")
            self._is_json = True
            return StreamRecord(*self._parse_values(record))
        if not isinstance(record, dict):
            raise InvalidLineError("expected a JSON object or list")
        keys, items = tuple(record), list(record.values())
        if (columns := self._json_columns.get(keys)) is None:
            indices = match_names(self._sensor_names, keys)
            if all(index is None for index in indices):
                if re.search(rf"(?i)\b(?:{_KEEP_ALIVE_WORD})\b", line):
                    return None
                if not self._sensor_names:
                    raise InvalidLineError("the model has no column names, so each line must be a list of readings")
                raise InvalidLineError(f"none of the model's sensors is among {format_list(keys)[:200]}")
            try:
                columns = self._find_columns(list(keys), list(map(_format_item, items)), indices)
            except ValueError as error:
                raise InvalidLineError(error) from None
            if len(self._json_columns) >= _MAX_CACHED_LAYOUTS:
                self._json_columns.clear()
            # A null time does not show that the key is not a time.
            if columns.time_parser.fields or None not in items:
                self._json_columns[keys] = columns
        self._is_json = True
        for index in [*columns.time_parser.indices, *(column[0] for column in columns.quality_columns)]:
            items[index] = _format_item(items[index])
        return self._make_record(items, columns)

    def _parse_row(self, row: Row) -> StreamRecord:
        if self._columns is None and self._separator == " " and len(row) == len(self._header) + 1:
            self._header = label_clock_column(self._header, row)
            self._sensor_indices = match_names(self._sensor_names, make_column_names(self._header, len(row)))
            self._width = len(self._header)
        if self._columns is None:
            # A row may omit the trailing cells that have no name.
            last_used = max(index for index in self._sensor_indices if index is not None)
            self._min_width = 1 + max(
                [last_used, *(index for index, label in enumerate(self._header) if label.strip())]
            )
        if len(row) < self._min_width or (len(row) > self._width and "".join(row[self._width :]).strip()):
            raise InvalidLineError(f"{format_count(len(row), 'cell')} where {self._width} are expected")
        if self._columns is None:
            names = make_column_names(self._header, len(row))
            columns = self._find_columns(names, row, self._sensor_indices)
            if (
                not columns.time_parser.fields
                and not self._options.time
                and any(
                    is_time_name(name) and classify_cell(cell) is not CellKind.NUMBER and not cell[:1].isdigit()
                    for name, cell in zip(names, row)
                )
            ):
                raise InvalidLineError("the row has no time")
            self._columns = columns
            self._min_width = max([self._min_width, *(index + 1 for index in columns.time_parser.indices)])
        return self._make_record(row, self._columns)

    def _find_columns(self, names: list[str], row: Row, sensor_indices: list[int | None]) -> _Columns:
        sensors = {index: sensor for sensor, index in enumerate(sensor_indices)}
        time_parser = RowTimeParser(names, row, [k for k in range(len(row)) if k not in sensors], self._options)
        if self._time_parser:
            time_parser.continue_from(self._time_parser)
        self._time_parser = time_parser
        samples = {index: ColumnSample(name, [cell.strip()]) for index, (name, cell) in enumerate(zip(names, row))}
        targets = find_quality_columns(samples, names)
        # One column's 192 shows the convention of those that start with a bad code.
        is_opc = not self._options.good_quality and any(samples[index].cells == ["192"] for index in targets)
        quality_columns: list[Any] = [
            (index, names[index], sensor, {"192": None} if is_opc else {})
            for index, target in targets.items()
            for column, sensor in sensors.items()
            if index not in sensors and column is not None
            if column == target or (target is None and self._options.good_quality)
        ]
        if self._options.good_quality and not quality_columns:
            raise ValueError("--good-quality: no column holds quality codes")
        return _Columns(sensor_indices, time_parser, quality_columns)

    def _make_record(self, row: list[Any], columns: _Columns) -> StreamRecord:
        values, unfillable = self._parse_values([None if k is None else row[k] for k in columns.sensor_indices])
        for index, name, sensor, qualities in columns.quality_columns:
            code = row[index].strip() if index < len(row) else ""
            if code not in qualities and len(qualities) < _MAX_QUALITY_CODES:
                # A code's meaning depends on which others occur: 0 is bad beside 192.
                counts = dict.fromkeys([*qualities, code], 1)
                qualities |= dict.fromkeys(counts) | (interpret_codes(counts, name, self._options.good_quality) or {})
            if quality := qualities.get(code):
                values[sensor] = values[sensor] if quality is Quality.IDLE else math.nan
                unfillable += [sensor] * (quality is not Quality.BAD and math.isnan(values[sensor]))
        parser = columns.time_parser
        if not parser.fields:
            return StreamRecord(values, unfillable)
        time_text = " ".join([row[index].strip() for index in parser.indices])
        seconds = parser.parse_row(row)
        if math.isnan(seconds):
            raise InvalidLineError(f"{time_text[:60]!r} is not a time")
        return StreamRecord(values, unfillable, time_text, round(seconds * 1e6))

    def _parse_values(self, items: list[Any]) -> tuple[list[float], list[int]]:
        """Return the readings, with NaN if missing, and the indices of the unfillable ones."""
        try:
            # With decimal commas, float() would misread 1.234.
            values, unfillable = self._parse_mixed_values(items) if self._decimal == "," else ([*map(float, items)], [])
        except InvalidLineError:
            raise
        except TypeError, ValueError, OverflowError:
            values, unfillable = self._parse_mixed_values(items)
        if not self._sentinels.isdisjoint(values):
            values = [math.nan if value in self._sentinels else value for value in values]
        return values, unfillable

    def _parse_mixed_values(self, items: list[Any]) -> tuple[list[float], list[int]]:
        has_decimal_comma = self._decimal == ","
        values, unfillable = [], []
        for item in items:
            try:
                values.append(
                    float(item.translate(_COMMA_TO_POINT) if has_decimal_comma and type(item) is str else item)
                )
            except TypeError, ValueError, OverflowError:
                text = "" if item is None else str(item).strip()
                values.append(self._parse_formatted(text, items) if text else math.nan)
                has_decimal_comma = self._decimal == ","
                if text and math.isnan(values[-1]) and not self._options.is_fillable(text):
                    unfillable.append(len(values) - 1)
        return values, unfillable

    def _parse_formatted(self, text: str, row: list[Any]) -> float:
        """Parse a cell that float() rejects; the other cells of `row` may determine the decimal mark."""
        number = strip_unit(text)
        decimal = self._options.decimal or infer_decimal_mark([number])
        if not decimal and "," in number:
            default_mark = "," if self._separator == ";" else None
            self._decimal = self._decimal or infer_decimal_mark(map(str, row)) or default_mark
        elif decimal == ",":
            self._decimal = decimal
        value = parse_number(number, decimal or self._decimal or ".")
        # One row is insufficient evidence that 1,234 has a thousands separator.
        if not decimal and math.isfinite(value) and ("." if self._decimal == "," else ",") in number:
            raise InvalidLineError(f"{text!r} is ambiguous; pass --decimal point or --decimal comma")
        if math.isnan(value) and not self._options.is_missing(text):
            raise InvalidLineError(f"{text[:60]!r} is not a number; mark it as missing with --na-values")
        return value


def _format_item(item: Any) -> str:
    return str(item) if isinstance(item, str | int | float) else ""
