"""Parse a file into sensor values and times, keeping its raw cells for the writer."""

import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from itnet.io import numbers, roles
from itnet.io.columns import match_names, select_columns
from itnet.io.grid import Readings, align_times
from itnet.io.layout import SEPARATORS
from itnet.io.loaders import load_raw_table
from itnet.io.messages import format_count, format_list
from itnet.io.missing import MissingCells, mask_missing, mask_shared_minima
from itnet.io.numbers import FloatArray, NumericColumn
from itnet.io.options import ReadOptions, format_duration, parse_duration
from itnet.io.parsed_table import CellFlag, ParsedTable, Sensor
from itnet.io.raw_table import ProgressCallback, RawTable
from itnet.io.series import Series
from itnet.io.structure import Structure, find_structure
from itnet.io.time_columns import ParsedTimes

__all__ = ["ParsedTable", "read_table"]

# A model's column names, or their count.
type ModelColumns = Sequence[str] | int | None


def read_table(
    path: str | os.PathLike[str],
    options: ReadOptions | None = None,
    model_columns: ModelColumns = None,
    raw_table: RawTable | None = None,
    *,
    on_progress: ProgressCallback | None = None,
    **option_values: Any,
) -> ParsedTable:
    """Read a table of readings as the commands do. Raise ValueError if it is malformed or ambiguous.

    Parameters
    ----------
    path : str or path
        A delimited text, JSON lines, workbook, Parquet or .npy file, which may be compressed; or a Parquet directory.
    options : ReadOptions, default=None
        How to read it. None detects the layout.
    model_columns : list of str, or int, default=None
        The sensors to return, in this order, or their required count.
    raw_table : RawTable, default=None
        The cells of `path`, if they are already loaded.
    on_progress : callable, default=None
        Receives the bytes read so far and the file's size.
    **option_values
        Fields of `ReadOptions`, named as the commands' options: ``na_values=[-999], resample="10min"``.

    Returns
    -------
    ParsedTable
        The readings, and what was detected.

    Examples
    --------
    >>> import itnet
    >>> itnet.datasets.simulate_plant(50).to_csv("plant.csv")
    >>> itnet.io.read_table("plant.csv", columns=["TI-*"]).to_frame().shape
    (50, 4)
    """
    path, options = Path(path), replace(options or ReadOptions(), **option_values)
    try:
        raw_table = raw_table or load_raw_table(path, options, on_progress)
        with ThreadPoolExecutor(options.thread_count) as executor:
            return _parse_table(path, raw_table, options, model_columns, executor)
    except (ValueError, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise ValueError(f"{path}: {error}") from error


def _parse_table(
    path: Path, raw_table: RawTable, options: ReadOptions, model_columns: ModelColumns, executor: Executor
) -> ParsedTable:
    structure = find_structure(raw_table, options, _find_named_columns(raw_table, options, model_columns))
    selected, empty_names = _select_sensors(raw_table, structure, options, model_columns, executor)
    detects_sentinels = not (options.keep_sentinels or options.is_simulation or raw_table.is_array)

    def mask_series(series: Series, numeric: NumericColumn) -> MissingCells:
        quality = structure.quality_masks.get(series.column_index)
        return mask_missing(series, numeric, quality, options, detects_sentinels)

    all_series, columns = [series for series, _ in selected], [numeric.values for _, numeric in selected]
    missing = list(executor.map(mask_series, all_series, [numeric for _, numeric in selected]))
    sensors = [
        Sensor(series.name, series.column_index, numeric.decimal, numeric.unit, cells.sentinels, series.times)
        for (series, numeric), cells in zip(selected, missing, strict=True)
    ]
    notes = _format_layout_notes(raw_table, sensors, structure) + mask_shared_minima(columns, missing)
    if empty_names:
        notes.append(f"no readings at all: {format_list(empty_names)}")
    flags = [cells.flags for cells in missing]
    if structure.is_wide and not options.resample:
        rows = all_series[0].rows
        times = structure.times[0].take_rows(rows) if structure.times else None
    else:
        times, rows, all_readings, note = _align_series(all_series, columns, flags, options)
        sensors = [replace(sensor, readings=readings) for sensor, readings in zip(sensors, all_readings, strict=True)]
        columns = [readings.compute_means(len(rows)) for readings in all_readings]
        flags = [_flag_grid_cells(readings, len(rows)) for readings in all_readings]
        notes += [note] if note else []
    values, cell_flags = _stack_columns(columns), np.array(flags).T
    counts = Counter[str]()
    for cells in missing:
        counts.update(cells.counts)
    return ParsedTable(
        path, raw_table, sensors, values, cell_flags, times, rows, structure.is_data, structure.times, counts, notes
    )


def _find_named_columns(raw_table: RawTable, options: ReadOptions, model_columns: ModelColumns) -> list[int]:
    """Return the raw columns that are known to be sensors. Names that match none may be the tags of a long table."""
    if isinstance(model_columns, Sequence):
        if indices := [index for index in match_names(model_columns, raw_table.names) if index is not None]:
            return indices
        model_columns = len(model_columns) if raw_table.header_index is None else None
    if model_columns == len(raw_table.names):
        return list(range(model_columns))
    with suppress(ValueError):
        return select_columns(options.columns, raw_table.names, "--columns")
    return []


def _match_series(patterns: Sequence[str], series: list[Series], raw_table: RawTable, option: str) -> list[int]:
    """Return the indices of the series that match `patterns` by their own name or by their column's."""
    members = {item.name: [index] for index, item in enumerate(series)}
    column_members: dict[str, list[int]] = {name: [] for name in raw_table.names if name not in members}
    for index, item in enumerate(series):
        column_members.get(raw_table.names[item.column_index], []).append(index)
    names, groups = [*members, *column_members], [*members.values(), *column_members.values()]
    return list(dict.fromkeys([*groups[index] for index in select_columns(patterns, names, option)]))


def _find_named_series(
    raw_table: RawTable, series: list[Series], options: ReadOptions, model_columns: ModelColumns
) -> list[int] | None:
    chosen = _match_series(options.columns, series, raw_table, "--columns")
    if isinstance(model_columns, Sequence):
        matches = match_names(model_columns, [item.name for item in series])
        if not (missing := [name for name, index in zip(model_columns, matches, strict=True) if index is None]):
            return [index for index in matches if index is not None]
        if raw_table.header_index is not None:
            raise ValueError(f"the model requires columns that the table lacks: {format_list(missing)}")
    return chosen if options.columns else None


def _select_sensors(
    raw_table: RawTable, structure: Structure, options: ReadOptions, model_columns: ModelColumns, executor: Executor
) -> tuple[list[tuple[Series, NumericColumn]], list[str]]:
    """Return the sensors with their numbers, and the names of the series that have no readings."""
    series = structure.series
    named = _find_named_series(raw_table, series, options, model_columns)
    ignored = {index for index, item in enumerate(series) if item.column_index in structure.auxiliary_indices}
    ignored |= {*_match_series(options.ignore, series, raw_table, "--ignore")}
    if options.columns:
        ignored |= {*range(len(series))} - {*_match_series(options.columns, series, raw_table, "--columns")}
    if isinstance(model_columns, Sequence) and named and raw_table.header_index is not None and ignored & {*named}:
        conflicts = format_list(series[index].name for index in named if index in ignored)
        raise ValueError(f"the model needs {conflicts} as readings, but --columns, --ignore or --time excludes them")
    candidates = {
        index: series[index]
        for index in (range(len(series)) if named is None else named)
        if index not in ignored and len(series[index].rows)
    }
    parsed = _parse_series(raw_table, candidates, options, executor)
    empty_indices = [index for index, numeric in parsed.items() if _has_no_readings(numeric, options)]
    expected_count = len(model_columns) if isinstance(model_columns, Sequence) else model_columns
    if named is None:
        indices = {*_match_series(options.forced_columns, series, raw_table, "--inputs or --outputs")}
        indices |= {
            index
            for index in parsed.keys() - ({*empty_indices} if not raw_table.is_array else set())
            if raw_table.is_array or roles.is_sensor(series[index].name, series[index].cells, parsed[index], options)
        }
        # When columns are matched by index, an all-missing sensor keeps its index.
        if len(indices.union(empty_indices)) == expected_count:
            indices.update(empty_indices)
        parsed = {index: numeric for index, numeric in parsed.items() if index in indices}
    elif non_numeric := candidates.keys() - parsed.keys():
        raise ValueError(f"column {series[min(non_numeric)].name!r} is not numeric")
    _check_sensor_count(len(parsed), expected_count)
    empty_names = [name for index in empty_indices if (name := series[index].name) != f"column {index + 1}"]
    return [(series[index], numeric) for index, numeric in parsed.items()], empty_names


def _has_no_readings(numeric: NumericColumn, options: ReadOptions) -> bool:
    """Return whether a column holds only blanks, status words and sentinels."""
    is_detected = not (options.keep_sentinels or options.is_simulation) and len(numeric.values) >= 5
    # The first rows decide most columns.
    for values in (numeric.values[:100], numeric.values):
        distinct = np.unique(values[np.isfinite(values)]).tolist()
        if not all(
            value in options.sentinels or (is_detected and roles.is_sentinel_value(value)) for value in distinct
        ):
            return False
    return bool(distinct) or not roles.count_unknown_words(numeric, options)


def _check_sensor_count(n_sensors: int, expected_count: int | None) -> None:
    if not n_sensors:
        raise ValueError("no column holds readings; see --separator, --header and --columns")
    if expected_count not in (None, n_sensors):
        raise ValueError(
            f"{format_count(n_sensors, 'column')} of readings, but the model expects {expected_count}; "
            "choose them with --columns or --ignore"
        )


def _parse_series(
    raw_table: RawTable, candidates: dict[int, Series], options: ReadOptions, executor: Executor
) -> dict[int, NumericColumn]:
    """Parse every series of text or numbers, with its own decimal mark or else the file's."""
    text = {index: item.cells for index, item in candidates.items() if numbers.is_text(item.cells)}
    inferred_marks = {} if options.decimal else {index: numbers.infer_column_decimal(text[index]) for index in text}
    file_marks = {mark for mark in inferred_marks.values() if mark}
    separator = raw_table.dialect.separator if raw_table.dialect else None
    marks = {}
    for index, item in candidates.items():
        if index in text:
            try:
                marks[index] = (
                    options.decimal
                    or inferred_marks[index]
                    or numbers.resolve_ambiguous_decimal(item.cells, file_marks, separator)
                )
            except ValueError as error:
                raise ValueError(f"column {item.name!r}: {error}") from None
        elif numbers.is_numeric(item.cells):
            marks[index] = "."
    cells = [candidates[index].cells for index in marks]
    # Series of one length are parsed into the rows of one array, which `_stack_columns` reuses.
    lengths = set(map(len, cells))
    outputs = list(np.empty((len(cells), *lengths))) if len(lengths) == 1 else [None] * len(cells)
    return dict(zip(marks, executor.map(numbers.parse_numbers, cells, marks.values(), outputs), strict=True))


def _align_series(
    all_series: list[Series], columns: list[FloatArray], flags: list[Any], options: ReadOptions
) -> tuple[ParsedTimes, numbers.IndexArray, list[Readings], str]:
    """Return the grid's times, the raw row of each time, each series' readings, and a note."""
    all_times = [series.times for series in all_series if series.times]
    first, zero = all_times[0], np.timedelta64(0, "us")
    ticks = []
    for series, times in zip(all_series, all_times, strict=True):
        # Each time column is continuous at the offset of its own first row.
        shift = (first.utc_offset or zero) - (times.utc_offset or zero)
        ticks.append((times.continuous[series.rows] + shift).view(np.int64))
    grid, grid_rows, step = align_times(ticks, parse_duration(options.resample) if options.resample else None)
    raw_rows, local_shifts = np.zeros(len(grid), np.intp), np.zeros(len(grid), np.int64)
    for series, times, series_ticks, rows in reversed(list(zip(all_series, all_times, ticks, grid_rows, strict=True))):
        raw_rows[rows[::-1]] = series.rows[::-1]
        local_shifts[rows] = times.local[series.rows].view(np.int64) - series_ticks
    grid_times = replace(
        first,
        column_indices=sorted({*times.column_indices for times in all_times}),
        local=(grid + local_shifts).view("datetime64[us]"),
        continuous=grid.view("datetime64[us]"),
    )
    all_readings = [
        Readings(series.rows, rows, values, flag != CellFlag.UNFILLABLE)
        for series, rows, values, flag in zip(all_series, grid_rows, columns, flags, strict=True)
    ]
    shared_count = sum(len(rows) - len(np.unique(rows)) for rows in grid_rows)
    notes = [f"aligned on a grid of {format_duration(step)} (see --resample)"] if step else []
    notes += [f"{format_count(shared_count, 'reading')} averaged with another at the same time"] * bool(shared_count)
    return grid_times, raw_rows, all_readings, "; ".join(notes)


def _flag_grid_cells(readings: Readings, n_rows: int) -> Any:
    """Flag the cells that have no reading which a repair could be written to."""
    flags = np.full(n_rows, CellFlag.UNFILLABLE, np.uint8)
    flags[readings.grid_rows[readings.is_fillable]] = 0
    return flags


def _stack_columns(columns: list[FloatArray]) -> FloatArray:
    """Return `columns` as (n_rows, n_columns) in column-major order; in place if they are rows of one array."""
    storage = columns[0].base
    if not isinstance(storage, np.ndarray) or storage.shape[1:] != columns[0].shape:
        return np.array(columns).T
    # The columns are in storage order, so none is overwritten before it is moved.
    for row, column in zip(storage, columns):
        if not np.may_share_memory(row, column):
            row[:] = column
    return storage[: len(columns)].T


def _format_layout_notes(raw_table: RawTable, sensors: list[Sensor], structure: Structure) -> list[str]:
    notes = []
    if raw_table.dialect and raw_table.dialect.separator != ",":
        notes.append(SEPARATORS.get(raw_table.dialect.separator, f"{raw_table.dialect.separator!r} between cells"))
    if any(sensor.decimal == "," for sensor in sensors):
        notes.append("decimal commas")
    if raw_table.header_index is None:
        notes.append("no column names")
    elif raw_table.header_index:
        notes.append(f"names on row {raw_table.header_index + 1}")
    header_end = 0 if raw_table.header_index is None else raw_table.header_index + 1
    if metadata_row_count := len(raw_table.header_rows) - header_end:
        notes.append(f"{format_count(metadata_row_count, 'row')} of units or remarks above the data")
    if (skipped := np.flatnonzero(~structure.is_data)).size:
        notes.append(
            f"{format_count(skipped.size, 'row')} without a time or data left alone, from data row {skipped[0] + 1:,}"
        )
    return notes + raw_table.notes + structure.notes
