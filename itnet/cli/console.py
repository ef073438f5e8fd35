"""Console output: results on standard output, diagnostics on standard error."""

import json
import math
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

lazy from tqdm import tqdm

EXIT_OK = 0
EXIT_FAILURE = 1
EXIT_FAULTS_FOUND = 3
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def print_diagnostic(line: str) -> None:
    """Print `line` on standard error."""
    _print_sanitized(line, sys.stderr)


def print_notes(args: Namespace, lines: Iterable[str]) -> None:
    """Print `lines` on standard error, except under ``--quiet``."""
    if args.quiet:
        return
    if is_progress_enabled(args):
        # Clear the progress bar's line; the bar is redrawn at its next step.
        sys.stderr.write("\r\x1b[K")
    for line in lines:
        print_diagnostic(line)


def print_result(args: Namespace, result: dict[str, Any], lines: Iterable[str]) -> None:
    """Print a command's result: as JSON under ``--json``, otherwise as `lines`."""
    if args.json:
        print(json.dumps(result, allow_nan=False))
    elif not args.quiet:
        for line in lines:
            _print_sanitized(line, sys.stdout)


def to_json_number(value: float) -> float | None:
    return value if math.isfinite(value) else None


def is_progress_enabled(args: Namespace) -> bool:
    return not args.quiet and sys.stderr.isatty()


@contextmanager
def show_progress(args: Namespace, n_steps: int) -> Iterator[Callable[[str], None]]:
    """Yield a function that advances a progress bar to a named step; a no-op without a terminal."""
    if not is_progress_enabled(args):
        yield lambda _: None
        return
    with tqdm(total=n_steps, leave=False, bar_format="{desc:12} |{bar:24}| {n}/{total} {elapsed}") as bar:

        def start_step(step: str) -> None:
            bar.n += bool(bar.desc)
            bar.set_description_str(step)

        yield start_step


@contextmanager
def show_read_progress(args: Namespace) -> Iterator[Callable[[int, int], None] | None]:
    """Yield a callback for `read_table` that shows a bar of bytes once reading is slow; None without a terminal."""
    if not is_progress_enabled(args):
        yield None
        return
    with tqdm(desc="reading", unit="B", unit_scale=True, leave=False, delay=0.3) as bar:

        def set_position(position: int, size: int) -> None:
            bar.total = size
            bar.update(position - bar.n)

        yield set_position


def align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lay out rows of text in indented columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _print_sanitized(line: str, stream: TextIO) -> None:
    # Tag names come from files: they must not inject control sequences or raise UnicodeEncodeError.
    encoding = stream.encoding or "utf-8"
    text = _CONTROL_CHARACTERS.sub(" ", line)
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)
