"""``itnet surrogate``: fit an emulator on a table of simulator runs, add runs to it, and predict with it."""

import warnings
from argparse import Namespace
from typing import Any

import numpy as np

import itnet
from itnet.cli import console, models
from itnet.cli.commands.surrogate_tables import (
    TrainingData,
    list_categorical_inputs,
    make_read_options,
    read_cases,
    read_training_data,
)
from itnet.cli.loading import format_model_summary, get_column_labels, load_model
from itnet.io import writer
from itnet.io.columns import match_names, select_columns
from itnet.io.messages import format_count, format_list
from itnet.io.paths import check_outputs
from itnet.io.reader import read_table
from itnet.runtime import Emulator, Validation
lazy from itnet.cli.commands.surrogate_report import write_report


def run_fit(args: Namespace) -> None:
    check_outputs([args.file, args.output_file], [args.output, args.report])
    if not (args.output_file or args.inputs or args.outputs):
        raise ValueError("specify --inputs or --outputs, or pass the outputs as a second file")
    with console.show_progress(args, 2) as start_step:
        start_step("reading")
        data = read_training_data(args, args.inputs, args.outputs)
        start_step("fitting")
        estimator = models.create_estimator("Surrogate", args)
        estimator.set_params(exclude_diverged=not args.keep_diverged, keep_runs=args.keep_runs)
        if args.log:
            names = list(getattr(data.Y, "columns", data.tables[-1].names))
            estimator.set_params(log=select_columns(args.log, names, "--log"))
        _train_and_save(args, estimator, estimator.fit, data, 0)


def run_update(args: Namespace) -> None:
    check_outputs([args.file, args.output_file], [args.output, args.report])
    check_outputs([args.model], [args.report])
    model: Emulator = load_model(args.model, Emulator)
    if model.runs is None:
        raise ValueError(
            f"{args.model} does not hold its runs: use 'itnet surrogate fit' on a table of all runs, with --keep-runs "
            "to allow later updates"
        )
    inputs, outputs = model.columns.names, model.data_transform.layer.columns.names
    if not (args.output_file or inputs):
        raise ValueError(f"{args.model} has no column names: pass the outputs as a second file")
    args.categorical = [name for name, labels in zip(inputs or (), model.categories) if labels]
    data = read_training_data(args, inputs, outputs or ([model.output_name] if model.output_name else None))
    estimator = itnet.load(args.model).set_params(n_threads=args.threads, verbose=0, checkpoint=None, keep_runs=True)
    _train_and_save(args, estimator, estimator.partial_fit, data, len(model.runs.inputs))


def _train_and_save(args: Namespace, estimator: Any, train: Any, data: TrainingData, n_earlier_runs: int) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*seem to have diverged")  # reported below, by row number
        train(data.X, data.Y, data.sample_weight, data.groups)
    metadata, validation = models.save_model(estimator, args.output), estimator.model_.validation
    # Runs are numbered from 1 as the data rows of their file, after those that the model already held.
    run_numbers = np.r_[np.arange(n_earlier_runs), n_earlier_runs + data.tables[0].row_indices] + 1
    result: dict[str, Any] = {
        "input": [table.to_dict() for table in data.tables],
        "model": metadata,
        "written": {"output": str(args.output)},
    }
    lines = [f"Wrote {args.output}", *format_model_summary(metadata)]
    if estimator.keep_runs:
        lines.append("The file holds the training runs")
    if validation is not None:
        summary = validation.to_dict()
        summary |= {key: run_numbers[summary[key]].tolist() for key in ("worst_runs", "suspect_runs", "failed_runs")}
        result["validation"] = summary
        lines += _format_validation(estimator.model_, validation, summary["worst_runs"])
        for key, problem in (("failed_runs", "have no outputs"), ("suspect_runs", "seem to have diverged")):
            if summary[key]:
                runs = format_list(map(str, summary[key]), 10)
                console.print_diagnostic(f"itnet: warning: excluded runs that {problem}: {runs}")
    if args.report:
        write_report(args.report, estimator, args.file.name, run_numbers)
        result["written"]["report"] = str(args.report)
        lines.append(f"Wrote {args.report}")
    console.print_result(args, result, lines)


def _format_validation(model: Emulator, validation: Validation, worst_runs: list[int]) -> list[str]:
    names = get_column_labels(model.data_transform.layer.columns, "output")
    errors = np.nan_to_num(validation.output_relative_error)
    rows = [
        ("RMS error", f"{validation.rmse:.4g} ({100 * validation.relative_error:.2g}% of the outputs' deviation)"),
        ("95% intervals cover", f"{validation.coverage:.1%}"),
        ("worst outputs", ", ".join(f"{names[i]} ({100 * errors[i]:.2g}%)" for i in np.argsort(-errors)[:3])),
        ("worst runs", ", ".join(map(str, worst_runs[:5]))),
    ]
    return [f"On {format_count(len(validation.runs), 'held-out run')}:", *console.align_columns(rows)]


def run_predict(args: Namespace) -> None:
    check_outputs([args.file, args.model], [args.output])
    writer.check_format(args.output)
    emulator: Emulator = load_model(args.model, Emulator)
    outputs = emulator.data_transform.layer.columns
    with console.show_progress(args, 3) as start_step:
        start_step("reading")
        table, X = read_cases(args.file, args, emulator)
        notes, names = table.format_summary("input"), emulator.columns.names or table.raw_table.names
        categorical = [name for name, labels in zip(names, emulator.categories) if labels]
        console.print_notes(args, list_categorical_inputs(notes, categorical) if categorical else notes)
        start_step("predicting")
        inputs = emulator.read_inputs(X)
        results = predicted = emulator.predict_table(inputs, args.threads or 0)
        headers = names = get_column_labels(outputs, "output")
        if args.std:
            results = np.hstack([predicted, emulator.compute_std(inputs.values, predicted)])
            headers = [*names, *(f"{name} std" for name in names)]
        start_step("writing")
        output_indices = match_names(outputs.names or [], table.raw_table.names)
        passthrough_indices = sorted(set(range(len(table.raw_table.names))) - set(output_indices))
        writer.write_results(args.output, table, headers, results, passthrough_indices)

    n_outside = _warn_of_extrapolation(emulator, X, inputs.values)
    result: dict[str, Any] = {"input": table.to_dict(), "rows_outside_range": n_outside}
    lines = [f"Wrote {args.output}: {format_count(len(predicted), 'row')} x {format_count(len(names), 'output')}"]
    if output_indices and None not in output_indices:
        errors = predicted - read_table(args.file, make_read_options(args), names, table.raw_table).values
        if not np.isnan(errors).all():
            result["rms_error"] = float(np.sqrt(np.nanmean(errors**2)))
            lines.append(f"RMS error against the outputs in {args.file}: {result['rms_error']:.4g}")
    console.print_result(args, result | {"written": {"output": str(args.output)}}, lines)


def _warn_of_extrapolation(emulator: Emulator, X: np.ndarray, values: np.ndarray) -> int:
    """Return the count of rows outside the region of the runs. `values` is X with codes for its categories."""
    n_outside, is_beyond = int(emulator.outside_range(X, 0.05).any(axis=1).sum()), emulator.exceeds_bounds(values, 0.05)
    if n_beyond := int(is_beyond.any(axis=1).sum()):
        names = format_list(np.compress(is_beyond.any(axis=0), get_column_labels(emulator.columns)).tolist())
        console.print_diagnostic(
            f"itnet: warning: {format_count(n_beyond, 'row')} outside the training range of {names}"
        )
    if n_outside > n_beyond:
        rows = format_count(n_outside - n_beyond, "row")
        console.print_diagnostic(f"itnet: warning: {rows} in regions where runs failed or none lie")
    return n_outside
