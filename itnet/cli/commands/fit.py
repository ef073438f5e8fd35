"""``itnet fit``: fit a model on a table of training data, and save it."""

from argparse import Namespace

from itnet.cli import console, models
from itnet.cli.loading import format_model_summary
from itnet.cli.repair_options import apply_repair_options
from itnet.io.paths import check_outputs


def run_fit(args: Namespace) -> None:
    check_outputs([args.file], [args.output])
    with console.show_progress(args, 2) as start_step:
        start_step("reading")
        table = models.read_input(args.file, args)
        console.print_notes(args, table.format_summary())
        start_step("fitting")
        estimator = models.fit_estimator(table, args, args.kind)
        if args.kind == "monitor":
            # Some options can be validated only against the fitted sensors' roles.
            apply_repair_options(estimator.model_, args, table.names)
        metadata = models.save_model(estimator, args.output)
    result = {"input": table.to_dict(), "model": metadata, "written": {"output": str(args.output)}}
    console.print_result(args, result, [f"Wrote {args.output}", *format_model_summary(metadata)])
