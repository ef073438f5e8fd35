"""The options of ``surrogate``."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from itnet.cli.arguments.common import LIST_ARGUMENT, add_command, add_general_options, parse_positive_int
from itnet.cli.arguments.reading import add_table_options


def add_surrogate_command(commands: Any) -> None:
    summary = "emulate a slow simulator from a table of its runs"
    actions = commands.add_parser("surrogate", help=summary, description=f"{summary.capitalize()}.")
    actions = actions.add_subparsers(title="actions", metavar="ACTION", required=True)
    for add_action in (_add_fit, _add_update, _add_predict, _add_sensitivity, _add_calibrate, _add_suggest):
        add_action(actions)


def _add_fit(actions: Any) -> None:
    fit = add_command(
        actions,
        "fit FILE [OUTPUT_FILE] -o MODEL",
        "surrogate:run_fit",
        "learn a simulator's outputs from its inputs, and save the model",
        "surrogate fit runs.csv --inputs depth speed 'wind*' -o sonar.itnet",
        "surrogate fit inputs.npy outputs.npy -o sonar.itnet",
    )
    _add_run_options(fit)
    fit.add_argument("--inputs", metavar="NAME", help="input columns (default: all but the outputs)", **LIST_ARGUMENT)
    fit.add_argument("--outputs", metavar="NAME", help="output columns (default: all but the inputs)", **LIST_ARGUMENT)
    fit.add_argument("--components", type=parse_positive_int, metavar="N", help="output components (default: chosen)")
    fit.add_argument(
        "--hidden",
        type=parse_positive_int,
        metavar="N",
        help="units in each hidden layer (default: chosen)",
        **LIST_ARGUMENT,
    )
    fit.add_argument("--log", metavar="NAME", help="positive outputs to model by their logarithm", **LIST_ARGUMENT)
    fit.add_argument(
        "--categorical", metavar="NAME", help="inputs whose numbers are categories, as text is", **LIST_ARGUMENT
    )
    fit.add_argument("--keep-diverged", action="store_true", help="do not exclude runs that seem to have diverged")
    fit.add_argument("--keep-runs", action="store_true", help="store the runs in the model file, for 'update'")
    fit.add_argument("--seed", type=int, metavar="N", help="the random seed (default: 0)")
    add_table_options(fit, columns=False)
    add_general_options(fit)


def _add_update(actions: Any) -> None:
    update = add_command(
        actions,
        "update MODEL FILE [OUTPUT_FILE] -o MODEL",
        "surrogate:run_update",
        "add runs to a model from 'fit --keep-runs', and fit it again",
        "surrogate update sonar.itnet new_runs.csv -o sonar.itnet",
    )
    _add_model_argument(update)
    _add_run_options(update)
    add_table_options(update, columns=False)
    add_general_options(update)


def _add_predict(actions: Any) -> None:
    predict = add_command(
        actions,
        "predict MODEL FILE -o TABLE",
        "surrogate:run_predict",
        "predict the outputs for each row of inputs",
        "surrogate predict sonar.itnet cases.csv -o levels.csv",
    )
    _add_model_argument(predict)
    predict.add_argument("file", type=Path, metavar="FILE", help="the inputs, one case a row")
    predict.add_argument("-o", "--output", type=Path, metavar="TABLE", required=True, help="write the predictions")
    predict.add_argument("--std", action="store_true", help="also write each prediction's standard deviation")
    add_table_options(predict)
    add_general_options(predict)


def _add_sensitivity(actions: Any) -> None:
    parser = add_command(
        actions,
        "sensitivity MODEL",
        "surrogate_analysis:run_sensitivity",
        "rank the inputs by their Sobol indices",
        "surrogate sensitivity sonar.itnet --range depth=50:100 -o indices.csv",
    )
    _add_model_argument(parser)
    parser.add_argument("-o", "--output", type=Path, metavar="TABLE", help="write the indices of each output")
    _add_analysis_options(parser)


def _add_calibrate(actions: Any) -> None:
    parser = add_command(
        actions,
        "calibrate MODEL FILE --noise-std STD",
        "surrogate_analysis:run_calibrate",
        "infer the inputs behind measured outputs",
        "surrogate calibrate sonar.itnet measured.csv --noise-std 0.5 --range depth=80 -o posterior.csv",
    )
    _add_model_argument(parser)
    parser.add_argument("file", type=Path, metavar="FILE", help="some or all outputs; several rows are repeats")
    parser.add_argument(
        "--noise-std",
        metavar="STD",
        required=True,
        help="the measurements' standard deviation: NUMBER for all outputs, then any NAME=NUMBER",
        **LIST_ARGUMENT,
    )
    parser.add_argument("--samples", type=parse_positive_int, default=2000, metavar="N", help="(default: 2000)")
    parser.add_argument("-o", "--output", type=Path, metavar="TABLE", help="write the posterior samples")
    add_table_options(parser, columns=False)
    _add_analysis_options(parser)


def _add_suggest(actions: Any) -> None:
    parser = add_command(
        actions,
        "suggest MODEL N -o TABLE",
        "surrogate_analysis:run_suggest",
        "choose the runs that should lower the error most",
        "surrogate suggest sonar.itnet 20 -o next_runs.csv",
    )
    _add_model_argument(parser)
    parser.add_argument("n_runs", type=parse_positive_int, metavar="N", help="the number of runs")
    parser.add_argument("-o", "--output", type=Path, metavar="TABLE", required=True, help="write their inputs")
    _add_analysis_options(parser)


def _add_model_argument(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a model from 'itnet surrogate fit'")


def _add_run_options(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="the runs, one a row")
    parser.add_argument(
        "output_file", type=Path, nargs="?", metavar="OUTPUT_FILE", help="the runs' outputs, if they are not in FILE"
    )
    parser.add_argument("-o", dest="output", type=Path, metavar="MODEL", required=True, help="write the model")
    parser.add_argument("--groups", metavar="NAME", help="the column that labels rows from one run")
    parser.add_argument("--weights", metavar="NAME", help="the column of row weights")
    parser.add_argument("--report", type=Path, metavar="PAGE", help="write the validation and sensitivities as HTML")


def _add_analysis_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--range",
        metavar="NAME=VALUES",
        help="an input's LOW:HIGH, its fixed value, or its categories separated by commas (default: as in the runs)",
        **LIST_ARGUMENT,
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="the random seed (default: 0)")
    add_general_options(parser)
