"""Options for reading a file or a stream."""

import math
import re
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import numpy as np

from itcore.parallel import default_threads
from itnet.io.cells import CellKind, classify_cell, is_gap_word, is_missing_marker, parse_number

_LIST_FIELDS = ("na_values", "time", "columns", "ignore", "tag", "good_quality")
_CHOICES = {"decimal": (".", ","), "date_order": ("dmy", "mdy", "ymd")}
_SECONDS_PER_UNIT = {"ms": 1e-3, "s": 1, "min": 60, "h": 3600, "d": 86_400}
_MAX_STEP_SECONDS = 366 * 86_400


@dataclass(frozen=True)
class ReadOptions:
    """How to read a table. None or an empty list means that the value is detected, and names may be patterns.

    Parameters
    ----------
    separator : str, default=None
        The one character between cells.
    decimal : {".", ","}, default=None
        The decimal mark.
    encoding : str, default=None
        The text encoding, if it is neither UTF-8 nor UTF-16.
    header : int, default=None
        The row of names, counted from 1, or 0 for none.
    sheet : str, default=None
        The sheet of a workbook.
    na_values : list of numbers or str, default=()
        Further values that mark a gap.
    time : list of str, default=()
        The time column, or date and time columns, or "none".
    date_order : {"dmy", "mdy", "ymd"}, default=None
        How to read a date such as 01/02/03.
    columns : list of str, default=()
        Use only these columns as sensors.
    ignore : list of str, default=()
        Do not use these columns as sensors.
    year : int, default=None
        The first row's year, if the times lack one.
    tag : list of str, default=()
        The columns that name each row's sensor in a long table, or "none".
    resample : str, default=None
        Align the readings on a grid with this step, such as "30s", "10min" or "1h".
    good_quality : list of str, default=()
        The codes of good readings in quality columns.
    keep_sentinels : bool, default=False
        Read values such as -9999 as numbers.
    threads : int, default=None
        The maximum thread count; None is all that are allowed.
    independent_rows : bool, default=False
        The rows are separate samples, so they are not pivoted by a label such as a station.
    is_simulation : bool, default=False
        The rows are simulator runs, so times and restarting counters are ordinary inputs.
    forced_columns : list of str, default=()
        Columns to read as numbers even if they resemble row counters.

    Examples
    --------
    >>> import itnet
    >>> itnet.io.ReadOptions(na_values=[-200], date_order="dmy").na_values
    ('-200',)
    """

    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: int | None = None
    sheet: str | None = None
    na_values: Sequence[str] = ()
    time: Sequence[str] = ()
    date_order: str | None = None
    columns: Sequence[str] = ()
    ignore: Sequence[str] = ()
    year: int | None = None
    tag: Sequence[str] = ()
    resample: str | None = None
    good_quality: Sequence[str] = ()
    keep_sentinels: bool = False
    threads: int | None = None
    independent_rows: bool = False
    is_simulation: bool = False
    forced_columns: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in _LIST_FIELDS:
            value = getattr(self, name)
            object.__setattr__(self, name, tuple(map(str, [value] if np.isscalar(value) else value)))
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise ValueError(f"{name} must be one of {choices}, not {value!r}")
        if self.separator is not None and len(self.separator) != 1:
            raise ValueError(f"separator must be one character, not {self.separator!r}")
        if self.year is not None and not 1000 <= self.year <= 9000:
            raise ValueError(f"--year must have four digits, not {self.year!r}")
        if self.resample is not None:
            parse_duration(self.resample)

    @property
    def thread_count(self) -> int:
        return self.threads or default_threads()

    @cached_property
    def missing_markers(self) -> list[str]:
        """`na_values`, also split at commas unless the comma is part of a number."""
        lists = [text for text in self.na_values if classify_cell(text) is not CellKind.NUMBER]
        return list(dict.fromkeys([*self.na_values, *(part.strip() for text in lists for part in text.split(","))]))

    @cached_property
    def sentinels(self) -> dict[float, str]:
        """The numbers that denote a missing value, each with its label."""
        labels = {math.inf: "infinity", -math.inf: "infinity"}
        for text in self.missing_markers:
            value = parse_number(text, "," if "," in text else ".")
            if not math.isnan(value):
                # A float32 source stores only the nearest float32 to a sentinel such as -999.9.
                with np.errstate(over="ignore"):
                    labels = {value: text, float(np.float32(value)): text} | labels
        return labels

    def is_missing(self, text: str) -> bool:
        """Return whether non-numeric `text` denotes a missing value, by default or through `na_values`."""
        return text in self.missing_markers or is_missing_marker(text)

    def is_fillable(self, text: str) -> bool:
        """Return whether an estimate may replace non-numeric `text`. Any other word, such as OFF, is kept."""
        return text in self.missing_markers or is_gap_word(text)

    @classmethod
    def from_arguments(cls, args: Namespace) -> Self:
        arguments = {field.name: getattr(args, field.name, None) for field in fields(cls)}
        return cls(**{name: value for name, value in arguments.items() if value is not None})


def parse_duration(text: str) -> int:
    """Return the microseconds in a duration such as "10min"."""
    match = re.fullmatch(rf"([0-9]+(?:\.[0-9]+)?)? ?({'|'.join(_SECONDS_PER_UNIT)})", str(text).lower())
    seconds = float(match[1] or 1) * _SECONDS_PER_UNIT[match[2]] if match else 0
    if not 1e-6 <= seconds <= _MAX_STEP_SECONDS:
        raise ValueError(f"--resample expects a step of up to 366d, such as 500ms, 30s, 10min, 1h or 1d, not {text!r}")
    return round(seconds * 1e6)


def format_duration(microseconds: int) -> str:
    """Return the text that `parse_duration` reads as `microseconds`."""
    for unit, seconds in reversed(_SECONDS_PER_UNIT.items()):
        if microseconds % round(seconds * 1e6) == 0:
            return f"{microseconds // round(seconds * 1e6)}{unit}"
    return f"{microseconds / 1000}ms"
