"""``itnet info``: describe this installation, a model, or how a table is read."""

from argparse import Namespace

import numpy as np

from itnet import runtime
from itnet.cli import console
from itnet.cli.loading import describe_model, format_model_summary, is_model_file
from itnet.cli.sensor_roles import describe_sensors, format_sensor_table
from itnet.config import get_config
lazy from itnet.cli.models import read_input


def run_info(args: Namespace) -> None:
    if args.file is None:
        metadata = get_config()
        console.print_result(args, metadata, console.align_columns(list(metadata.items())))
    elif is_model_file(args.file):
        _describe_model(args)
    else:
        _describe_table(args)


def _describe_model(args: Namespace) -> None:
    model = runtime.load(args.file)
    metadata, sensors = describe_model(model), []
    if isinstance(model, runtime.Monitor):
        metadata["repair"] = model.detector_model.settings.repair
        sensors = describe_sensors(model, metadata["columns"])
    lines = [str(args.file), *format_model_summary(metadata)]
    if sensors:
        metadata["sensors"] = sensors
        lines += ["", *format_sensor_table(sensors)]
    console.print_result(args, metadata, lines)


def _describe_table(args: Namespace) -> None:
    table = read_input(args.file, args)
    values = table.values
    ranges = zip(table.names, np.isnan(values).sum(axis=0).tolist(), np.fmin.reduce(values), np.fmax.reduce(values))
    rows = [(name, f"{n_missing:,}", f"{low:.6g}", f"{high:.6g}") for name, n_missing, low, high in ranges]
    lines = console.align_columns([("sensor", "gaps", "lowest", "highest"), *rows])
    console.print_result(args, table.to_dict(), [*table.format_summary(), "", *lines])
