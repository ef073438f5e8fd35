"""The options of ``reduce``, ``export``, ``info`` and ``demo``."""

from pathlib import Path
from typing import Any

from itnet.cli.arguments.common import add_command, add_fit_options, add_general_options
from itnet.cli.arguments.reading import add_table_options


def add_reduce_command(commands: Any) -> None:
    parser = add_command(
        commands,
        "reduce FILE -o TABLE",
        "reduce:run_reduce",
        "turn each row's readings into a few nonlinear components",
        "reduce plant.csv --components 2 -o map.csv",
        "reduce today.csv --model net.itnet -o map.parquet",
    )
    parser.add_argument("file", type=Path, metavar="FILE", help="the table of readings")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="TABLE", required=True, help="write times, labels and components"
    )
    parser.add_argument("--model", type=Path, help="use a model from 'itnet fit' (default: fit on FILE itself)")
    add_fit_options(parser)
    add_table_options(parser)
    add_general_options(parser)


def add_export_command(commands: Any) -> None:
    parser = add_command(
        commands,
        "export MODEL -o FILE",
        "export:run_export",
        "write a surrogate, net or PCA as C source or as an ONNX file",
        "export pump.itnet -o pump.c --prefix pump",
        "export pump.itnet -o pump.onnx",
    )
    parser.add_argument("model", type=Path, metavar="MODEL", help="the model file")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", required=True, help="NAME.c (NAME.h is written too) or NAME.onnx"
    )
    parser.add_argument("--prefix", metavar="NAME", help="the start of every public C name (default: model)")
    add_general_options(parser, threads=False)


def add_info_command(commands: Any) -> None:
    parser = add_command(
        commands,
        "info [FILE]",
        "info:run_info",
        "describe a model, show how a table is read, or show this installation",
        "info plant.itnet",
        "info plant.csv --na-values -999",
        "info",
    )
    parser.add_argument("file", type=Path, nargs="?", metavar="FILE", help="a model or a table")
    add_table_options(parser)
    add_general_options(parser, threads=False)


def add_demo_command(commands: Any) -> None:
    parser = add_command(
        commands,
        "demo",
        "demo:run_demo",
        "reproduce a paper's results on simulated data",
        "demo",
        "demo --paper rotation",
    )
    parser.add_argument(
        "--paper", choices=["input-training", "rotation"], default="input-training", help="(default: %(default)s)"
    )
    parser.add_argument("--full", action="store_true", help="run the rotation paper at its full size")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default="itnet-demo",
        metavar="DIRECTORY",
        help="for figures (default: %(default)s)",
    )
    parser.add_argument("--traceback", action="store_true", help="print the traceback of an error")
