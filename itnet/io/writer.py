"""Write a table back in its source's layout, with repairs applied, and write results beside its rows."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from itnet.io import numbers
from itnet.io.cells import is_gap_word
from itnet.io.compression import get_format_suffix, is_compressed
from itnet.io.layout import make_column_names
from itnet.io.numbers import FloatArray, IndexArray
from itnet.io.output_formats import OutputTable, check_limits, is_text_format, save_array, save_table
from itnet.io.parsed_table import CellFlag, ParsedTable, Sensor
from itnet.io.raw_table import JSON_LINES_SUFFIXES, PARQUET_SUFFIXES, WORKBOOK_SUFFIXES, Dialect
from itnet.io.rows import find_untimed_rows

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")
_BINARY_SUFFIXES = (*WORKBOOK_SUFFIXES, *PARQUET_SUFFIXES, ".npy")


class Repair(NamedTuple):
    """Replacement values for one sensor, and their ascending indices among the rows of `ParsedTable.values`."""

    rows: IndexArray
    values: FloatArray


class _CellChanges(NamedTuple):
    """The cells of one sensor that change, by their row in the raw table."""

    raw_rows: IndexArray
    old_values: FloatArray
    new_values: FloatArray


def check_format(path: Path | None, source: Path | None = None, has_text: bool = False) -> None:
    """Raise ValueError if the suffix of `path` is not a writable format."""
    if path is None:
        return
    suffix = get_format_suffix(path)
    supported = [".csv", ".tsv", ".xlsx", ".parquet", *([] if has_text else [".npy"])]
    is_source_text = source and suffix == get_format_suffix(source) not in (*_BINARY_SUFFIXES, *JSON_LINES_SUFFIXES)
    if is_compressed(path) and suffix in _BINARY_SUFFIXES:
        raise ValueError(f"{path}: only text formats are written compressed")
    if suffix not in (*supported, *_TEXT_SUFFIXES, *PARQUET_SUFFIXES) and not is_source_text:
        raise ValueError(f"{path}: unsupported suffix {suffix!r}; expected one of {', '.join(supported)}")


def check_capacity(path: Path, table: ParsedTable) -> None:
    """Raise ValueError if `write_cleaned` would exceed a limit of the format. Call it before fitting."""
    raw_table = table.raw_table
    check_limits(path, raw_table.names, raw_table.columns, raw_table.header_rows)


def write_cleaned(path: Path, table: ParsedTable, repairs: Sequence[Repair]) -> None:
    """Write the raw cells of `table`, with one `Repair` applied to each sensor. Unfillable cells never change."""
    raw_table, suffix = table.raw_table, path.suffix.lower()
    if suffix == ".npy" and table.is_grid:
        values = table.values.copy()
        for index, repair in enumerate(repairs):
            values[repair.rows, index] = repair.values
        save_array(path, np.where(table.unfillable_mask, table.values, values))
        return
    columns = _apply_changes(table, _locate_changes(table, repairs))
    dialect = _choose_dialect(path, table)
    output = OutputTable(raw_table.names, columns, raw_table.header_rows, dialect, table.decimal)
    if is_text_format(path):
        save_table(path, output)
    elif suffix in PARQUET_SUFFIXES and raw_table.schema is not None:
        schema = raw_table.schema
        columns = [column.cast(data_type) for column, data_type in zip(columns, schema.types, strict=True)]
        # pandas finds its index by the names that it wrote.
        save_table(path, replace(output, names=schema.names, columns=columns, metadata=schema.metadata))
    else:
        # A workbook's copy keeps its totals and notes; other typed outputs hold the records only.
        rows = np.arange(raw_table.n_rows) if suffix == ".xlsx" and raw_table.worksheets else _find_record_rows(table)
        columns, words = _convert_column_types(table, dict(enumerate(columns)), rows, suffix != ".npy")
        if suffix == ".npy":
            save_array(path, np.column_stack([columns[index].to_numpy() for index in sorted(table.sensor_indices)]))
        elif suffix == ".xlsx":
            save_table(path, replace(output, columns=columns, words=words, worksheets=raw_table.worksheets))
        else:
            save_table(path, _add_status_columns(replace(output, columns=columns), words, table))


def write_changes(path: Path, table: ParsedTable, repairs: Sequence[Repair]) -> None:
    """Write one row for each cell that `write_cleaned` changes."""
    changes = _locate_changes(table, repairs)
    sensors = np.repeat(np.arange(len(changes)), [len(change.raw_rows) for change in changes])
    rows, old_values, new_values = (np.concatenate(parts) for parts in zip(*changes, strict=True))
    columns = {"row": rows + 1}
    if table.source_times:
        columns["time"] = np.concatenate(
            [sensor.times.local[change.raw_rows] for sensor, change in zip(table.sensors, changes) if sensor.times]
        )
    columns |= {
        "sensor": pa.array(table.names).take(sensors),
        "reason": pa.array(["fault", "gap"]).take(np.isnan(old_values).astype(np.int8)),
        "old": pa.array(old_values, from_pandas=True),
        "new": new_values,
    }
    write_table(path, pa.table(columns).take(np.argsort(rows, kind="stable")), table)


def write_results(
    path: Path, table: ParsedTable, names: Sequence[str], results: np.ndarray, passthrough_indices: Sequence[int]
) -> None:
    """Write the passthrough columns followed by `results`, of shape (n_rows, len(names)); for a grid, its times."""
    rows = table.row_indices if table.is_grid else _find_record_rows(table)
    if len(rows) > len(results):
        padded = np.full((len(rows), results.shape[1]), np.nan, results.dtype)
        padded[table.is_data[rows]] = results
        results = padded
    if path.suffix.lower() == ".npy":
        save_array(path, results)
        return
    raw_columns = {index: table.raw_table.columns[index] for index in passthrough_indices}
    labels = [table.raw_table.names[index] for index in raw_columns]
    if table.is_grid and table.times:
        labels, passthrough = ["time"], [pa.chunked_array([table.times.local])]
    elif is_text_format(path):
        passthrough = [column.take(rows) for column in raw_columns.values()]
    else:
        passthrough = _convert_column_types(table, raw_columns, rows)[0]
    computed = [pa.chunked_array([column]) for column in np.ascontiguousarray(results.T)]
    write_table(path, pa.table(passthrough + computed, make_column_names([*labels, *names], 0)), table)


def write_table(path: Path, table: pa.Table, source: ParsedTable) -> None:
    """Write a new table with the dialect and decimal mark of `source`."""
    names = table.column_names
    save_table(path, OutputTable(names, table.columns, [names], _choose_dialect(path, source), source.decimal))


def _choose_dialect(path: Path, source: ParsedTable) -> Dialect:
    """Return the dialect of `source`, with another separator if the suffix of `path` requires it."""
    dialect, suffix = source.raw_table.dialect or Dialect(), get_format_suffix(path)
    if suffix == ".tsv":
        return replace(dialect, separator="\t")
    if suffix == ".csv" != get_format_suffix(source.path) and dialect.separator not in ",;":
        return replace(dialect, separator="," if source.decimal == "." else ";")
    return dialect


def _locate_changes(table: ParsedTable, repairs: Sequence[Repair]) -> list[_CellChanges]:
    changes = []
    for index, (sensor, (rows, values)) in enumerate(zip(table.sensors, repairs, strict=True)):
        if readings := sensor.readings:
            indices, values = readings.select_repaired(rows, values)
            # The grid's means have more decimals than the readings.
            values = numbers.round_to_resolution(values, readings.values)
            changes.append(_CellChanges(readings.raw_rows[indices], readings.values[indices], values))
        else:
            is_fillable = table.cell_flags[rows, index] != CellFlag.UNFILLABLE
            rows, values = rows[is_fillable], values[is_fillable]
            changes.append(_CellChanges(table.row_indices[rows], table.values[rows, index], values))
    return changes


def _apply_changes(table: ParsedTable, changes: Sequence[_CellChanges]) -> list[pa.ChunkedArray]:
    columns = list(table.raw_table.columns)
    by_column: dict[int, list[tuple[IndexArray, pa.Array]]] = {}
    for sensor, change in zip(table.sensors, changes, strict=True):
        if len(change.raw_rows):
            cells = _create_cells(change.new_values, columns[sensor.column_index], sensor)
            by_column.setdefault(sensor.column_index, []).append((change.raw_rows, cells))
    for index, parts in by_column.items():
        rows, cells = np.concatenate([rows for rows, _ in parts]), pa.concat_arrays([cells for _, cells in parts])
        is_new = np.zeros(len(columns[index]), bool)
        is_new[rows] = True
        replaced = pc.replace_with_mask(columns[index].combine_chunks(), is_new, cells.take(np.argsort(rows)))
        columns[index] = pa.chunked_array([replaced])
    return columns


def _create_cells(values: FloatArray, column: pa.ChunkedArray, sensor: Sensor) -> pa.Array:
    """Convert `values` to the type and notation of the sensor's `column`."""
    if numbers.is_text(column):
        return numbers.format_numbers(values, sensor.decimal, sensor.unit).combine_chunks()
    if pa.types.is_integer(column.type):
        limits = np.iinfo(column.type.to_pandas_dtype())
        values = np.clip(np.rint(values), limits.min, limits.max)
    return pa.array(values, from_pandas=not pa.types.is_floating(column.type)).cast(column.type, safe=False)


def _find_record_rows(table: ParsedTable) -> IndexArray:
    """Return the raw rows that are records, with or without a time."""
    time_indices = table.times.column_indices if table.times else []
    return np.union1d(np.flatnonzero(table.is_data), find_untimed_rows(table.raw_table, table.is_data, time_indices))


def _convert_column_types(
    table: ParsedTable, raw_columns: dict[int, pa.ChunkedArray], rows: IndexArray, keeps_digits: bool = True
) -> tuple[list[pa.ChunkedArray], dict[int, pa.ChunkedArray]]:
    """Return the `rows` with text converted to numbers or timestamps, and the text that could not be, by column.

    With `keeps_digits`, a sensor's column stays text if float64 would round one of its integers.
    """
    sensors: dict[int, list[Sensor]] = {}
    for sensor in table.sensors:
        sensors.setdefault(sensor.column_index, []).append(sensor)
    # Times keep their text if a timestamp would lose their zone or invent a year.
    timestamps = {
        times.column_indices[0]: times.local
        for times in table.source_times
        if len(times.column_indices) == 1 and times.is_absolute and times.utc_offset is None
    }
    columns, words = [], {}
    for index, column in raw_columns.items():
        converted: np.ndarray | None = None
        if not numbers.is_text(column):
            pass
        elif index in sensors:
            values = _parse_sensor_column(column, sensors[index], table.decimal)
            converted = None if keeps_digits and numbers.find_long_integers(column, values).any() else values[rows]
        elif index in timestamps and not numbers.match_pattern(column, r".*:[0-9]+[.,][0-9]{6}0*[1-9].*").any():
            converted = timestamps[index][rows]
        column = column if len(rows) == len(column) else column.take(rows)
        # Identifiers such as 007 and long serial numbers would lose digits as float64.
        if converted is None and numbers.is_text(column) and table.raw_table.schema is None:
            is_number = numbers.match_pattern(column, rf"-?(?:0|[1-9][0-9]{{0,14}})(?:[{table.decimal}][0-9]+)?")
            if is_number.any() and (is_number | numbers.match_pattern(column, "")).all():
                converted = numbers.parse_numbers(column, table.decimal).values
        if converted is not None:
            is_word = np.isnan(converted)
            if is_word.any():
                is_word &= ~numbers.match_pattern(column, r"(?i)\s*(?:nan|[-+0-9.,e]+)?\s*")
            if is_word.any():
                words[index] = pc.if_else(is_word, numbers.to_text(column), None)
            column = pa.chunked_array([converted])
        columns.append(column)
    return columns, words


def _parse_sensor_column(column: pa.ChunkedArray, sensors: list[Sensor], file_decimal: str) -> FloatArray:
    if len(sensors) == 1:
        return _parse_readings(column, sensors[0])
    values, column = numbers.parse_numbers(column, file_decimal).values, pa.chunked_array([column.combine_chunks()])
    for sensor in sensors:
        assert sensor.readings
        values[sensor.readings.raw_rows] = _parse_readings(column.take(sensor.readings.raw_rows), sensor)
    return values


def _parse_readings(cells: pa.ChunkedArray, sensor: Sensor) -> FloatArray:
    cells = numbers.strip_suffix(numbers.normalize_column(cells), sensor.unit) if sensor.unit else cells
    values = numbers.parse_numbers(cells, sensor.decimal).values
    return np.where(np.isin(values, sensor.sentinels), np.nan, values) if sensor.sentinels else values


def _add_status_columns(output: OutputTable, words: dict[int, pa.ChunkedArray], table: ParsedTable) -> OutputTable:
    """Append a text column for each numeric column that had words such as OFF, which a null would not preserve."""
    indices = [
        index
        for index in sorted(words.keys() & {*table.sensor_indices})
        if not all(map(is_gap_word, words[index].drop_null().unique().to_pylist()))
    ]
    names = make_column_names([*output.names, *(f"{output.names[index]}_status" for index in indices)], 0)
    return replace(output, names=names, columns=[*output.columns, *(words[index] for index in indices)])
