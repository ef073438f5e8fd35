"""The commands' options and help. This package imports only the standard library, to keep --help fast."""

from argparse import ArgumentParser, RawDescriptionHelpFormatter
from typing import NoReturn

from itnet import __version__
from itnet.cli.arguments import fill, monitor, other, surrogate

_EPILOG = """\
examples:
  itnet clean plant.csv -o clean.csv --report report.html
  itnet fit history.csv -o plant.itnet
  tail -n +1 -f live.csv | itnet watch plant.itnet

Tables are CSV, TSV, xlsx, Parquet or .npy files, a row for each time and a column for each sensor.
Exit codes: 0 done, 1 failed, 2 wrong usage, 3 faults found (only with --fail-on-fault)."""


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"itnet: error: {message} (see {self.prog} --help)\n")


def build_parser() -> ArgumentParser:
    parser = _Parser(
        prog="itnet",
        description="Find and repair bad sensors, reduce data, and emulate simulators.",
        epilog=_EPILOG,
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"itnet {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    monitor.add_clean_command(commands)
    fill.add_fill_command(commands)
    monitor.add_fit_command(commands)
    other.add_reduce_command(commands)
    monitor.add_watch_command(commands)
    surrogate.add_surrogate_command(commands)
    other.add_export_command(commands)
    other.add_info_command(commands)
    other.add_demo_command(commands)
    return parser
