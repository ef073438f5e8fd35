"""``itnet reduce``: write each row's latent variables with its time and labels."""

from argparse import Namespace

import numpy as np

from itnet.cli import console, models
from itnet.cli.loading import load_model
from itnet.io import writer
from itnet.io.messages import format_count
from itnet.io.paths import check_outputs
from itnet.runtime import Reducer
from itnet.runtime.monitoring.monitor import Monitor


def run_reduce(args: Namespace) -> None:
    check_outputs([args.file, args.model], [args.output])
    writer.check_format(args.output)
    reducer = None
    if args.model:
        models.check_no_fit_options(args)
        model = load_model(args.model, Reducer, Monitor)
        reducer = model.reducer if isinstance(model, Monitor) else model
    with console.show_progress(args, 3 + (not reducer)) as start_step:
        start_step("reading")
        # Each row gets its own components, so the rows of several stations stay separate.
        table = models.read_input(args.file, args, reducer.columns if reducer else None, independent_rows=not reducer)
        console.print_notes(args, table.format_summary())
        if not reducer:
            start_step("fitting")
            reducer = models.fit_estimator(table, args, "net").model_
        start_step("reducing")
        latent = reducer.transform(table.values, n_threads=args.threads or 0).astype(np.float32)
        start_step("writing")
        names = [f"component_{index + 1}" for index in range(latent.shape[1])]
        writer.write_results(args.output, table, names, latent, passthrough_indices=table.passthrough_indices)

    variance_ratios = reducer.explained_variance_ratio.tolist()
    n_unprojected = int(np.isnan(latent[:, 0]).sum())
    result = {
        "input": table.to_dict(),
        "explained_variance_ratio": variance_ratios,
        "unplaced_rows": n_unprojected,
        "written": {"output": str(args.output)},
    }
    component_count = format_count(len(variance_ratios), "component")
    lines = [f"Wrote {args.output}: {component_count}, explaining {sum(variance_ratios):.1%} of the variance"]
    if n_unprojected:
        lines.append(f"Left empty: {format_count(n_unprojected, 'row')} with too few readings to project.")
    console.print_result(args, result, lines)
