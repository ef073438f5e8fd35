"""``itnet fill``: write a copy of a time series with its gaps filled."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np

from itnet.cli import console, models
from itnet.cli.gaps import FilledGaps, fill_gaps
from itnet.cli.loading import load_model
from itnet.io import numbers, writer
from itnet.io.columns import select_columns
from itnet.io.messages import format_count, format_largest_counts
from itnet.io.paths import check_outputs
from itnet.io.reader import ParsedTable
from itnet.runtime.table import Columns
from itnet.runtime.temporal.imputer import TemporalImputer
lazy from itnet.training.monitoring.angles import find_angles


def run_fill(args: Namespace) -> None:
    outputs = {name: path for name in ("output", "std", "save_model") if (path := getattr(args, name))}
    check_outputs([args.file, args.model], outputs.values())
    writer.check_format(args.output, source=args.file)
    writer.check_format(args.std)
    model = None
    if args.model:
        models.check_no_fit_options(args)
        model = load_model(args.model, TemporalImputer)

    with console.show_progress(args, 3 + (not model)) as start_step:
        start_step("reading")
        table = models.read_input(args.file, args, model and model.columns)
        console.print_notes(args, table.format_summary())
        values, is_gap = table.values[table.time_order], np.isnan(table.values) & ~table.unfillable_mask
        try:
            if not model and (args.save_model or args.angles or np.isnan(values).any()):
                start_step("fitting")
                model = _fit_model(table, args)
            start_step("filling")
            result = fill_gaps(values, table.ordered_times, model, args.all, n_threads=args.threads)
        except ValueError as error:
            raise ValueError(f"{table.path}: {error}") from error
        start_step("writing")
        result = FilledGaps(*map(table.restore_file_order, result))
        _write_tables(args, table, result, is_gap)

    n_missing, n_left_empty = is_gap.sum(axis=0), (is_gap & result.is_left_empty).sum(axis=0)
    summary = {
        "input": table.to_dict(),
        "gaps": int(n_missing.sum()),
        "filled": int((n_missing - n_left_empty).sum()),
        "left_empty": {name: int(count) for name, count in zip(table.names, n_left_empty) if count},
        "written": {name: str(path) for name, path in outputs.items()},
    }
    console.print_result(args, summary, _format_summary(summary, args.all))


def _fit_model(table: ParsedTable, args: Namespace) -> TemporalImputer:
    if args.angles:
        angles = select_columns(args.angles, table.names, "--angles")
    else:
        values = table.values[table.time_order]
        angles = find_angles("auto", Columns(values.shape[1]), values, np.ones(len(values), bool)).columns.tolist()
    estimator = models.create_estimator("TimeSeriesImputer", args, angles=angles or None)
    estimator.fit(models.make_training_data(table), times=table.ordered_times)
    if args.save_model:
        models.save_model(estimator, args.save_model)
    return estimator.model_


def _write_tables(args: Namespace, table: ParsedTable, result: FilledGaps, is_gap: np.ndarray) -> None:
    # A sentinel value without an estimate is blanked.
    is_changed, repairs = is_gap & (~result.is_left_empty | table.sentinel_mask), []
    for sensor, readings in enumerate(table.values.T):
        rows = np.flatnonzero(is_changed[:, sensor])
        repairs.append(writer.Repair(rows, numbers.round_to_resolution(result.values[rows, sensor], readings)))
    writer.write_cleaned(args.output, table, repairs)
    if args.std:
        std = np.where(table.unfillable_mask, np.nan, result.std).astype(np.float32)
        writer.write_results(args.std, table, table.names, std, table.passthrough_indices)


def _format_summary(summary: dict[str, Any], fills_all: bool) -> Iterator[str]:
    yield f"Filled {summary['filled']:,} of {format_count(summary['gaps'], 'gap')}."
    if left_empty := summary["left_empty"]:
        reason = "no readings" if fills_all else "no reliable estimate (--all fills these too)"
        yield f"Left empty, with {reason}: {format_largest_counts(left_empty)}"
    yield f"Wrote {', '.join(summary['written'].values())}"
