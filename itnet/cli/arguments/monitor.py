"""The options of ``clean``, ``fit`` and ``watch``."""

import math
from argparse import ArgumentParser, ArgumentTypeError, _ActionsContainer
from pathlib import Path
from typing import Any

from itnet.cli.arguments.common import LIST_ARGUMENT, add_command, add_fit_options, add_general_options
from itnet.cli.arguments.reading import add_syntax_options, add_table_options


def add_clean_command(commands: Any) -> None:
    parser = add_command(
        commands,
        "clean FILE [-o TABLE] [--report PAGE]",
        "clean:run_clean",
        "fill gaps, repair bad readings, and say which sensors went bad and when",
        "clean plant.csv -o clean.csv --report report.html",
        "clean today.xlsx --model plant.itnet --events events.xlsx --na-values -999",
        "clean plant.csv -o clean.csv --protect '*_SP' --valid-range 'TI-*=0:400' --decisions events.csv",
    )
    parser.add_argument("file", type=Path, metavar="FILE", help="the table of readings; it is never changed")
    parser.add_argument("-o", "--output", type=Path, metavar="TABLE", help="write the cleaned table")
    parser.add_argument("--report", type=Path, metavar="PAGE", help="write a report, as one offline HTML page")
    parser.add_argument("--events", type=Path, metavar="TABLE", help="write the events, one a row")
    parser.add_argument(
        "--decisions", type=Path, metavar="TABLE", help="apply an --events table whose decision column you have edited"
    )
    parser.add_argument("--changes", type=Path, metavar="TABLE", help="write the changed cells, one a row")
    parser.add_argument("--model", type=Path, help="use a monitor from 'itnet fit' (default: fit on FILE itself)")
    parser.add_argument("--save-model", type=Path, metavar="MODEL", help="keep the monitor that was fitted")
    parser.add_argument("--keep-gaps", action="store_true", help="repair bad readings, but leave gaps as they are")
    parser.add_argument("--fail-on-fault", action="store_true", help="exit with 3 if any sensor went bad")
    _add_repair_options(parser)
    _add_monitor_options(add_fit_options(parser))
    add_table_options(parser)
    add_general_options(parser)


def add_fit_command(commands: Any) -> None:
    parser = add_command(
        commands,
        "fit FILE -o MODEL",
        "fit:run_fit",
        "learn a plant's normal behaviour from its history, and save the model",
        "fit history.csv -o plant.itnet",
        "fit history.parquet --kind net --components 3 -o net.itnet",
    )
    parser.add_argument("file", type=Path, metavar="FILE", help="history that is mostly healthy; gaps are fine")
    parser.add_argument("-o", "--output", type=Path, metavar="MODEL", required=True, help="write the model")
    parser.add_argument(
        "--kind",
        choices=["monitor", "net", "pca"],
        default="monitor",
        help="a monitor serves clean, watch and reduce; a bare net or PCA serves reduce (default: monitor)",
    )
    _add_repair_options(parser)
    _add_monitor_options(add_fit_options(parser))
    add_table_options(parser)
    add_general_options(parser)


def add_watch_command(commands: Any) -> None:
    parser = add_command(
        commands,
        "watch MODEL",
        "watch:run_watch",
        "check rows from standard input as they arrive, and answer each with a line of JSON",
        "watch plant.itnet < live.csv",
        "watch plant.itnet --events-only --state watch.state < live.jsonl",
    )
    parser.add_argument("model", type=Path, metavar="MODEL", help="a monitor from 'itnet fit'")
    parser.add_argument(
        "--events-only", action="store_true", help="answer only the rows on which an event starts or ends"
    )
    parser.add_argument("--state", type=Path, metavar="FILE", help="resume from this file, and save to it on exit")
    parser.add_argument("--fail-on-fault", action="store_true", help="exit with 3 if any sensor went bad")
    _add_repair_options(parser)
    add_syntax_options(parser.add_argument_group("reading the rows (delimited text or JSON lines)"))
    add_general_options(parser, threads=False)


def _add_repair_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("repairing (a model stores these; with a fitted model, they add to its own)")
    group.add_argument(
        "--repair",
        choices=["confirmed", "gaps", "none"],
        help="change gaps and confirmed faults, only gaps, or nothing (default: confirmed)",
    )
    group.add_argument(
        "--protect", metavar="NAME", help="sensors never to change or fill; * and ? are wildcards", **LIST_ARGUMENT
    )
    group.add_argument(
        "--valid-range",
        type=_parse_valid_range,
        metavar="NAME=LOW:HIGH",
        help="a reading outside is a confirmed fault; NAME may be a pattern, and one limit may be empty",
        **LIST_ARGUMENT,
    )


def _parse_valid_range(text: str) -> tuple[str, tuple[float, float]]:
    pattern, _, limits = text.rpartition("=")
    try:
        low_text, high_text = limits.split(":")
        low, high = float(low_text or -math.inf), float(high_text or math.inf)
        if pattern and low < high:
            return pattern, (low, high)
    except ValueError:
        pass
    raise ArgumentTypeError(f"expected NAME=LOW:HIGH with LOW < HIGH, such as TI-101=0:400 or 'FI-*=0:', not {text!r}")


def _add_monitor_options(group: _ActionsContainer) -> None:
    group.add_argument(
        "--false-alarm-rate", type=_parse_rate, metavar="FRACTION", help="of healthy rows (default: 0.01)"
    )
    group.add_argument(
        "--independent-rows", action="store_true", default=None, help="the rows are separate samples, not a time series"
    )


def _parse_rate(text: str) -> float:
    try:
        if 0 < float(text) < 0.5:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"expected a fraction between 0 and 0.5, such as 0.01, not {text!r}")
