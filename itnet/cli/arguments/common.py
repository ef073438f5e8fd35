"""Options and value parsers that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError, RawDescriptionHelpFormatter, _ActionsContainer
from typing import Any

LIST_ARGUMENT: dict[str, Any] = {"nargs": "+", "action": "extend"}


def add_command(commands: Any, usage: str, handler: str, summary: str, *examples: str) -> ArgumentParser:
    name, *operands = usage.split()
    parser: ArgumentParser = commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog="examples:\n" + "\n".join(f"  itnet {example}" for example in examples),
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.usage = " ".join(["%(prog)s", *operands, "[options]"])
    parser.set_defaults(handler=handler)
    return parser


def add_fit_options(parser: ArgumentParser) -> _ActionsContainer:
    group = parser.add_argument_group("fitting")
    group.add_argument(
        "--components", type=parse_positive_int, metavar="N", help="latent variables of the net (default: chosen)"
    )
    group.add_argument(
        "--hidden", type=parse_positive_int, metavar="N", help="hidden units of the net (default: chosen)"
    )
    group.add_argument(
        "--angles", metavar="NAME", help="sensors that wrap at 360 (a monitor finds them by itself)", **LIST_ARGUMENT
    )
    group.add_argument("--seed", type=int, metavar="N", help="the random seed (default: 0)")
    return group


def add_general_options(parser: ArgumentParser, threads: bool = True) -> None:
    group = parser.add_argument_group("general")
    group.add_argument("--json", action="store_true", help="print the result as JSON")
    group.add_argument("-q", "--quiet", action="store_true", help="print only warnings, errors and JSON")
    if threads:
        group.add_argument(
            "--threads", type=parse_positive_int, metavar="N", help="the maximum thread count (default: all)"
        )
    group.add_argument("--traceback", action="store_true", help="print the traceback of an error")


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)
