"""Read a command's input table, and configure, fit and save estimators."""

from argparse import Namespace
from pathlib import Path
from typing import Any

lazy import pandas as pd

import itnet
from itnet.cli.console import is_progress_enabled, show_read_progress
from itnet.cli.loading import describe_model
from itnet.cli.repair_options import set_repair_parameters
from itnet.io.columns import select_columns
from itnet.io.messages import format_count
from itnet.io.options import ReadOptions
from itnet.io.paths import attribute_errors_to
from itnet.io.reader import ParsedTable, read_table
from itnet.io.writer import check_capacity
from itnet.runtime.table import Columns

_ESTIMATORS = {"monitor": "SensorMonitor", "net": "ITNet", "pca": "MaskedPCA"}
# Command-line option -> estimator parameter.
_PARAMETERS = {
    "components": "n_components",
    "hidden": "n_hidden",
    "angles": "angles",
    "false_alarm_rate": "false_alarm_rate",
    "independent_rows": "time_ordered",
    "seed": "random_state",
}


def read_input(path: Path, args: Namespace, columns: Columns | None = None, **overrides: Any) -> ParsedTable:
    """Read the model's `columns` from `path`, or every sensor if `columns` is None.

    Raise ValueError if the format of `args.output` cannot hold the table. `overrides` are fields of ReadOptions.
    """
    model_columns = (columns.names or columns.count) if columns else None
    with show_read_progress(args) as on_progress:
        table = read_table(path, ReadOptions.from_arguments(args), model_columns, on_progress=on_progress, **overrides)
    if output := getattr(args, "output", None):
        check_capacity(output, table)
    return table


def check_no_fit_options(args: Namespace) -> None:
    """Raise ValueError for a fitting option, which --model would silently ignore."""
    for option in [*_PARAMETERS, "save_model"]:
        if getattr(args, option, None) is not None:
            raise ValueError(f"{_format_flag(option)} applies to fitting, but --model is already fitted")


def make_training_data(table: ParsedTable, columns: list[int] | None = None) -> Any:
    """Return the values in time order, as a DataFrame if the file has column names."""
    values, names = table.values[table.time_order], table.names
    if columns is not None:
        values, names = values[:, columns], [names[column] for column in columns]
    return values if table.raw_table.header_index is None else pd.DataFrame(values, columns=names, copy=False)


def create_estimator(name: str, args: Namespace, **overrides: Any) -> Any:
    """Create the estimator class `name` with the options in `args`; `overrides` take precedence."""
    estimator = getattr(itnet, name)(n_threads=args.threads, verbose=int(is_progress_enabled(args)))
    for option, parameter in _PARAMETERS.items():
        value = overrides.get(option, getattr(args, option, None))
        if value is not None:
            if parameter not in estimator.get_params():
                raise ValueError(f"{_format_flag(option)} does not apply to this kind of model")
            estimator.set_params(**{parameter: value})
    return estimator


def fit_estimator(table: ParsedTable, args: Namespace, kind: str) -> Any:
    """Fit an estimator of `kind` "monitor", "net" or "pca"."""
    if len(table.sensor_indices) < 2:
        raise ValueError(
            f"{table.path}: {format_count(len(table.sensor_indices), 'sensor')} ({table.names[0]}), "
            "but at least 2 are required; if each row is one reading, name the column of tags with --tag"
        )
    overrides: dict[str, Any] = {"independent_rows": False} if getattr(args, "independent_rows", None) else {}
    if args.angles:
        indices = select_columns(args.angles, table.names, "--angles")
        overrides["angles"] = (
            indices if table.raw_table.header_index is None else [table.names[index] for index in indices]
        )
    estimator = create_estimator(_ESTIMATORS[kind], args, **overrides)
    set_repair_parameters(estimator, args, table.names)
    X = make_training_data(table)
    try:
        return estimator.fit(X, times=table.ordered_times) if kind == "monitor" else estimator.fit(X)
    except ValueError as error:
        raise ValueError(f"{table.path}: {error}") from error


def save_model(estimator: Any, path: Path) -> dict[str, Any]:
    """Save a fitted estimator, and return its metadata."""
    with attribute_errors_to(path):
        estimator.save(path)
    return describe_model(estimator.model_)


def _format_flag(option: str) -> str:
    return "--" + option.replace("_", "-")
