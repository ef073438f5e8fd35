"""The options of ``fill``."""

from pathlib import Path
from typing import Any

from itnet.cli.arguments.common import LIST_ARGUMENT, add_command, add_general_options
from itnet.cli.arguments.reading import add_table_options


def add_fill_command(commands: Any) -> None:
    parser = add_command(
        commands,
        "fill FILE -o TABLE",
        "fill:run_fill",
        "fill the gaps of a time series, and change no reading",
        "fill plant.csv -o filled.csv",
        "fill today.csv --model plant.itnet -o filled.csv --std std.csv",
    )
    parser.add_argument("file", type=Path, metavar="FILE", help="the table of readings; it is never changed")
    parser.add_argument("-o", "--output", type=Path, metavar="TABLE", required=True, help="write the filled table")
    parser.add_argument("--std", type=Path, metavar="TABLE", help="write each cell's standard deviation")
    parser.add_argument("--all", action="store_true", help="also fill the gaps whose estimates are unreliable")
    parser.add_argument("--model", type=Path, help="use a saved TimeSeriesImputer (default: fit on FILE itself)")
    parser.add_argument("--save-model", type=Path, metavar="MODEL", help="keep the imputer that was fitted")
    group = parser.add_argument_group("fitting")
    group.add_argument("--angles", metavar="NAME", help="sensors that wrap at 360 (default: detected)", **LIST_ARGUMENT)
    group.add_argument("--seed", type=int, metavar="N", help="the random seed (default: 0)")
    add_table_options(parser)
    add_general_options(parser)
