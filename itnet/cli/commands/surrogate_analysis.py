"""``itnet surrogate sensitivity``, ``calibrate`` and ``suggest``."""

import warnings
from argparse import Namespace
from collections import Counter
from typing import Any

import numpy as np

import itnet
from itnet.cli import console
from itnet.cli.commands.surrogate_tables import make_read_options, write_columns
from itnet.cli.loading import get_column_labels, load_model
from itnet.io import writer
from itnet.io.columns import match_names, select_columns
from itnet.io.messages import format_count, format_list
from itnet.io.paths import check_outputs
from itnet.io.reader import read_table
from itnet.runtime import Emulator


def _load_surrogate(args: Namespace) -> tuple[Any, list[str], dict[int, Any]]:
    """Return the estimator, its input names, and the distributions that --range gives."""
    check_outputs([args.model, getattr(args, "file", None)], [args.output])
    writer.check_format(args.output, has_text=True)
    model: Emulator = load_model(args.model, Emulator)
    names, ranges = get_column_labels(model.columns), {}
    for text in args.range or []:
        pattern, _, value = text.rpartition("=")
        for index in select_columns([pattern or text], names, "--range"):
            try:
                ranges[index] = value.split(",") if model.categories[index] else [*map(float, value.split(":"))]
            except ValueError:
                raise ValueError(f"--range {text}: expected NAME=VALUE or NAME=LOW:HIGH") from None
    return itnet.load(args.model).set_params(n_threads=args.threads), names, ranges


def _print_result(args: Namespace, result: dict[str, Any], lines: list[str]) -> None:
    if args.output:
        result, lines = result | {"written": {"output": str(args.output)}}, [*lines, f"Wrote {args.output}"]
    console.print_result(args, result, lines)


def run_sensitivity(args: Namespace) -> None:
    surrogate, names, ranges = _load_surrogate(args)
    indices = surrogate.compute_sobol_indices(ranges, random_state=args.seed)
    if args.output:
        outputs = get_column_labels(surrogate.model_.data_transform.layer.columns, "output")
        columns = {"output": np.repeat(outputs, len(names)).tolist(), "input": names * len(outputs)}
        for order in ("first_order", "total_order"):
            low, high = getattr(indices, f"{order}_interval").reshape(-1, 2).T
            columns |= {order: getattr(indices, order).ravel(), f"{order}_low": low, f"{order}_high": high}
        write_columns(args.output, list(columns), list(columns.values()))
    fields = "first_order", "total_order", "first_order_interval", "total_order_interval"
    result = {field: getattr(indices, f"aggregated_{field}").tolist() for field in fields}
    rows = [("input", "first order", "total order")]
    for index in np.argsort(-indices.aggregated_total_order):
        first, total = (
            "{:.3f} ({:.3f} to {:.3f})".format(result[order][index], *result[f"{order}_interval"][index])
            for order in fields[:2]
        )
        rows.append((names[index], first, total))
    _print_result(
        args, {"inputs": names} | result, ["Fractions of the outputs' variance:", *console.align_columns(rows)]
    )


def _read_observation(args: Namespace, model: Emulator) -> np.ndarray:
    """Return rows of every output, with NaN for those that the file lacks."""
    outputs = model.data_transform.layer.columns
    table = read_table(args.file, make_read_options(args))
    if outputs.names is None or table.raw_table.header_index is None:
        return table.values.T if table.values.shape == (outputs.count, 1) else table.values
    matches = match_names(outputs.names, table.raw_table.names)
    observed = [position for position, index in enumerate(matches) if index is not None]
    if not observed:
        raise ValueError(f"{args.file} has none of the model's outputs: {format_list(outputs.names)}")
    table = read_table(args.file, make_read_options(args), [outputs.names[i] for i in observed], table.raw_table)
    rows = np.full((len(table.values), outputs.count), np.nan)
    rows[:, observed] = table.values
    return rows


def _parse_noise(texts: list[str], names: list[str]) -> np.ndarray:
    """Later values override earlier ones."""
    noise_std = np.full(len(names), np.nan)
    for text in texts:
        pattern, _, value = text.rpartition("=")
        columns = select_columns([pattern or "*"], names, "--noise-std")
        try:
            noise_std[columns] = float(value)
        except ValueError:
            raise ValueError(f"--noise-std {text}: expected a number or NAME=NUMBER") from None
    return noise_std


def run_calibrate(args: Namespace) -> None:
    surrogate, names, ranges = _load_surrogate(args)
    model = surrogate.model_
    noise_std = _parse_noise(args.noise_std, get_column_labels(model.data_transform.layer.columns, "output"))
    with warnings.catch_warnings(record=True, action="always") as caught:
        posterior = surrogate.calibrate_inputs(
            _read_observation(args, model), noise_std, priors=ranges, n_samples=args.samples, random_state=args.seed
        )
    for warning in caught or []:
        console.print_diagnostic(f"itnet: warning: {warning.message}")
    if args.output:
        write_columns(args.output, names, posterior.samples.T)
    summaries, rows = [], [("input", "best", "95% interval", "R-hat", "effective samples")]
    diagnostics = posterior.best_inputs.tolist(), posterior.r_hat.tolist(), posterior.effective_sample_size.tolist()
    for name, labels, samples, best, r_hat, size in zip(names, model.categories, posterior.samples.T, *diagnostics):
        summary = {"name": name, "best": best, "r_hat": r_hat, "effective_sample_size": size}
        if labels:
            summary["probabilities"] = {label: n / len(samples) for label, n in Counter(samples).most_common()}
            cells = best, format_list(f"{label} {value:.0%}" for label, value in summary["probabilities"].items())
        else:
            summary["interval"] = np.quantile(samples.astype(float), [0.025, 0.975]).tolist()
            cells = f"{best:.6g}", "{:.6g} to {:.6g}".format(*summary["interval"])
        summaries.append(summary)
        rows.append((name, *cells, f"{r_hat:.3f}", f"{size:,.0f}"))
    result = {"inputs": summaries, "converged": posterior.converged, "misfit": posterior.misfit}
    lines = [f"Posterior, with a misfit of {posterior.misfit:.3g} per observed value:", *console.align_columns(rows)]
    _print_result(args, result, lines)


def run_suggest(args: Namespace) -> None:
    surrogate, names, ranges = _load_surrogate(args)
    X = surrogate.suggest_runs(args.n_runs, ranges, random_state=args.seed)
    write_columns(args.output, names, X.T)
    _print_result(args, {"inputs": names, "runs": X.tolist()}, [f"Chose {format_count(len(X), 'run')}"])
