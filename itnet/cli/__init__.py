"""The ``itnet`` command: parse the arguments, run one command, and report any error in one line."""

import atexit
import gc
import importlib
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from itnet.cli.arguments import build_parser
from itnet.cli.console import EXIT_BROKEN_PIPE, EXIT_FAILURE, EXIT_INTERRUPTED, EXIT_OK, print_diagnostic

_EXTRA_BY_MODULE = dict.fromkeys(["matplotlib", "pandas", "pyarrow", "python_calamine", "xlsxwriter"], "cli")
_EXTRA_BY_MODULE["onnx"] = "onnx"


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (default: sys.argv), and return its exit code."""
    args = build_parser().parse_args(argv)
    if argv is None:
        # Raise KeyboardInterrupt, so that stack unwinding removes partial outputs.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        # At the default threshold, garbage collection during imports takes 10% of a short run.
        gc.set_threshold(200_000)
        # The collections during shutdown would traverse every imported module, only to free memory.
        atexit.register(gc.freeze)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_diagnostic(f"itnet: warning: {message}")
            module, function = args.handler.split(":")
            handler = getattr(importlib.import_module(f"itnet.cli.commands.{module}"), function)
            exit_code = handler(args) or EXIT_OK
        sys.stdout.flush()
        return exit_code
    except KeyboardInterrupt:
        print_diagnostic("itnet: interrupted")
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        # Python flushes standard output again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    except Exception as error:
        if args.traceback:
            raise
        print_diagnostic("itnet: error: " + " ".join(_format_error(error).splitlines()))
        return EXIT_FAILURE


def _format_error(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        package = (error.name or "").partition(".")[0]
        if extra := _EXTRA_BY_MODULE.get(package):
            return f"this command needs {package}; install it with: pip install 'itnet[{extra}]'"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError):
        return "out of memory; split the file, or use fewer columns with --columns"
    if isinstance(error, ValueError | OSError | ArithmeticError):
        return str(error)
    return f"{type(error).__name__}: {error} (internal error; rerun with --traceback)"
