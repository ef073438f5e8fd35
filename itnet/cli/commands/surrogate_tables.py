"""Read and write the tables of ``itnet surrogate``: runs, cases and results, with their categorical columns."""

from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
lazy import pandas as pd

from itnet.cli import console
from itnet.io import cells, numbers
from itnet.io.columns import match_names, select_columns
from itnet.io.compression import get_format_suffix
from itnet.io.loaders import load_raw_table
from itnet.io.messages import format_list
from itnet.io.options import ReadOptions
from itnet.io.output_formats import OutputTable, save_table
from itnet.io.raw_table import Dialect, RawTable
from itnet.io.reader import ParsedTable, read_table
from itnet.runtime import Emulator
from itnet.runtime.surrogate.inputs import format_category

MIN_RUNS_PER_CATEGORY = 3  # on average; a text column with more distinct values labels the runs


@dataclass(frozen=True)
class RunTable:
    """A parsed table. Columns are identified by their indices in its raw table."""

    table: ParsedTable
    text_indices: list[int]

    @property
    def names(self) -> list[str]:
        return self.table.raw_table.names

    def get_labels(self, index: int) -> np.ndarray:
        """Return a column's cells as text, with None for an empty cell."""
        column = self.table.raw_table.columns[index].take(self.table.row_indices)
        return np.array(
            [None if cell is None else format_category(cell).strip() or None for cell in column.to_pylist()]
        )

    def get_numbers(self, indices: Sequence[int]) -> np.ndarray:
        positions = {index: position for position, index in enumerate(self.table.sensor_indices)}
        for index in [index for index in indices if index not in positions][:1]:
            raise ValueError(f"{self.table.path}: column {self.names[index]!r} is not numeric")
        return self.table.values[:, [positions[index] for index in indices]]

    def get_inputs(self, indices: list[int]) -> np.ndarray:
        """Return the columns as floats, or as objects if any is text. Raise ValueError for a missing value."""
        is_text = np.isin(indices, self.text_indices)
        values = np.empty((len(self.table.values), len(indices)), object if is_text.any() else float)
        values[:, ~is_text] = self.get_numbers(np.compress(~is_text, indices).tolist())
        for position in np.flatnonzero(is_text):
            values[:, position] = [label or np.nan for label in self.get_labels(indices[position]).tolist()]
        for row, position in np.argwhere(values != values)[:1]:
            raise ValueError(
                f"{self.table.path}: column {self.names[indices[position]]!r}, data row "
                f"{self.table.row_indices[row] + 1:,} is missing; every input requires a value"
            )
        return values

    def attach_names(self, values: np.ndarray, indices: Sequence[int]) -> Any:
        """Return a DataFrame if the file has column names."""
        if self.table.raw_table.header_index is None:
            return values
        frame = pd.DataFrame(values, columns=[self.names[index] for index in indices]).infer_objects()
        return frame.astype({self.names[index]: "category" for index in indices if index in self.text_indices})


@dataclass(frozen=True)
class TrainingData:
    X: Any
    Y: Any
    sample_weight: np.ndarray | None
    groups: np.ndarray | None
    tables: list[ParsedTable]


def make_read_options(args: Namespace, **changes: Any) -> ReadOptions:
    options = ReadOptions.from_arguments(args)
    return replace(options, time=options.time or ["none"], is_simulation=True, **changes)


def _load_raw_table(path: Path, args: Namespace) -> RawTable:
    try:
        return load_raw_table(path, make_read_options(args))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _is_text_column(column: pa.ChunkedArray, options: ReadOptions) -> bool:
    if pa.types.is_dictionary(column.type):
        return True
    if not numbers.is_text(column):
        return False
    counts = Counter(cell.strip() for cell in numbers.sample_column(column).to_pylist() if cell and cell.strip())
    kinds = Counter[cells.CellKind]()
    for cell, count in counts.items():
        kinds[cells.classify_cell(cell)] += count * (cell not in options.missing_markers)
    # Status words, such as "failed", are missing values among numbers, and otherwise categories.
    n_numbers = kinds[cells.CellKind.NUMBER]
    return kinds.total() - (kinds[cells.CellKind.STATUS] if n_numbers else 0) > 2 * n_numbers


def _read_runs(path: Path, args: Namespace, patterns: Sequence[str], has_inputs: bool) -> RunTable:
    """Columns that match `patterns` are read even if they resemble row counters."""
    raw_table, options = _load_raw_table(path, args), make_read_options(args)
    names, ignored = raw_table.names, select_columns(options.ignore, raw_table.names, "--ignore")
    declared = select_columns(args.categorical or [], names, "--categorical") if has_inputs else []
    requested = select_columns(patterns, names, "--inputs or --outputs")
    text_indices = [
        index
        for index, column in enumerate(raw_table.columns)
        if index not in ignored and (index in declared or _is_text_column(column, options))
    ]
    forced = [names[index] for index in requested if index not in text_indices]
    options = replace(options, forced_columns=forced, ignore=[*options.ignore, *(names[i] for i in text_indices)])
    return RunTable(read_table(path, options, None, raw_table), text_indices)


def read_training_data(args: Namespace, input_patterns: Any, output_patterns: Any) -> TrainingData:
    """Patterns that are None stand for the other columns."""
    inputs, outputs = list(input_patterns or []), list(output_patterns or [])
    special = [name for name in (args.weights, args.groups) if name]
    first = _read_runs(args.file, args, [*inputs, *special, *([] if args.output_file else outputs)], True)
    last = _read_runs(args.output_file, args, outputs, False) if args.output_file else first
    weight_index, group_index = (
        select_columns([name], first.names, option)[0] if name else None
        for name, option in ((args.weights, "--weights"), (args.groups, "--groups"))
    )
    input_indices = _select_used(first, inputs, "--inputs")
    output_indices = _select_used(last, outputs, "--outputs")
    if first is last and (overlap := set(input_indices) & set(output_indices)):
        raise ValueError(f"{format_list(first.names[index] for index in sorted(overlap))} cannot be input and output")
    reserved = {weight_index, group_index}
    if not outputs:
        excluded = reserved.union(input_indices) if first is last else set()
        output_indices = [index for index in last.table.sensor_indices if index not in excluded]
    Y = last.get_numbers(output_indices)
    if len(Y) != len(first.table.values):
        raise ValueError(f"{args.file} has {len(first.table.values):,} runs, but {args.output_file} has {len(Y):,}")
    if not inputs:
        is_successful = ~np.isnan(Y).all(axis=1)
        categorical = [index for index in first.text_indices if _is_categorical(first.get_labels(index)[is_successful])]
        excluded = reserved.union(output_indices) if first is last else reserved
        input_indices = sorted({*first.table.sensor_indices, *categorical} - excluded)
    if not input_indices or not output_indices:
        raise ValueError(f"{args.file}: no columns are left for the {'outputs' if input_indices else 'inputs'}")
    tables = [first.table] if first is last else [first.table, last.table]
    categorical = [index for index in input_indices if index in first.text_indices]
    notes = [line for table in tables for line in table.format_summary("column")]
    if categorical:
        notes = list_categorical_inputs(notes, [first.names[index] for index in categorical])
        if unused := sorted(set(first.table.passthrough_indices) - {*categorical, group_index}):
            notes.append(f"  not used: {format_list(first.names[index] for index in unused)}")
    console.print_notes(args, notes)
    return TrainingData(
        first.attach_names(first.get_inputs(input_indices), input_indices),
        last.attach_names(Y, output_indices),
        None if weight_index is None else first.get_numbers([weight_index])[:, 0],
        None if group_index is None else first.get_labels(group_index),
        tables,
    )


def list_categorical_inputs(notes: list[str], names: list[str]) -> list[str]:
    """Return a table's summary with these inputs named. The reader takes every text column for an unused one."""
    return [*(line for line in notes if "carried along" not in line), f"  categorical inputs: {format_list(names)}"]


def _select_used(runs: RunTable, patterns: Sequence[str], option: str) -> list[int]:
    """Return the matching columns, without those that --ignore excludes."""
    available = {*runs.table.sensor_indices, *runs.text_indices}
    return [index for index in select_columns(patterns, runs.names, option) if index in available]


def _is_categorical(labels: np.ndarray) -> bool:
    """A column that is mostly empty holds remarks."""
    present = [label for label in labels.tolist() if label]
    return 2 * len(present) > len(labels) and 1 < len(set(present)) <= len(labels) / MIN_RUNS_PER_CATEGORY


def read_cases(path: Path, args: Namespace, model: Emulator) -> tuple[ParsedTable, np.ndarray]:
    """Return the table, and the model's inputs in its order."""
    raw_table, names = _load_raw_table(path, args), model.columns.names
    if not any(model.categories):
        table = read_table(path, make_read_options(args), names or model.columns.count, raw_table)
        return table, RunTable(table, []).get_inputs(table.sensor_indices)
    expected = names or raw_table.names[: model.columns.count]
    indices = [index for index in match_names(expected, raw_table.names) if index is not None]
    if len(indices) != model.columns.count:
        raise ValueError(f"{path}: the model requires the {model.columns.count} columns {format_list(expected)}")
    # The categorical columns are parsed as zeros, so that a table with no other input can be read.
    text_indices = [index for index, labels in zip(indices, model.categories) if labels]
    zeros = pa.chunked_array([np.zeros(raw_table.n_rows)])
    is_numeric_input = len(text_indices) < len(indices)
    columns = [
        zeros if index in text_indices and not is_numeric_input else column
        for index, column in enumerate(raw_table.columns)
    ]
    parsed = [raw_table.names[index] for index in indices if index not in text_indices or not is_numeric_input]
    table = read_table(path, make_read_options(args), parsed, replace(raw_table, columns=columns))
    table = replace(table, raw_table=raw_table, sensors=table.sensors if is_numeric_input else [])
    return table, RunTable(table, text_indices).get_inputs(indices)


def write_columns(path: Path, names: Sequence[str], columns: Sequence[Any]) -> None:
    """Write a table that has no source file whose dialect it could follow."""
    dialect = Dialect(separator="\t" if get_format_suffix(path) == ".tsv" else ",")
    arrays = [pa.chunked_array([list(column)]) for column in columns]
    save_table(path, OutputTable(list(names), arrays, [list(names)], dialect, "."))
