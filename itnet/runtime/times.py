"""Rows' times: reading them, finding the holes in them, and quoting them in results."""

import sys
from datetime import date, datetime
from typing import Any

import numpy as np

ROWS, DATES, NUMBERS = "no times", "dates", "numbers for times"
MICROSECONDS = np.dtype("datetime64[us]")
HOLE_FACTOR = 1.5  # a time step this many times the usual one is a hole


def read_times(times: Any, n_rows: int) -> tuple[np.ndarray, Any]:
    """Return `times` as datetime64[us] (in UTC, if they have a zone) or as float64, and their zone."""
    zone = getattr(getattr(times, "dtype", None), "tz", None)
    values = np.asarray(times, MICROSECONDS if zone else None)
    if values.shape != (n_rows,):
        raise ValueError(f"times has the shape {values.shape}, but there are {n_rows} rows")
    if values.dtype.kind == "O" and isinstance(values[0], date) and (zone := getattr(values[0], "tzinfo", None)):
        values = np.array([round(moment.timestamp() * 1e6) for moment in values]).view(MICROSECONDS)
    if values.dtype.kind == "m":
        values = values / np.timedelta64(1, "s")
    try:
        values = values.astype(float if values.dtype.kind in "iuf" else MICROSECONDS, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"times must be dates or numbers: {error}") from None
    if np.isnan(values).any():
        raise ValueError(f"row {np.isnan(values).argmax()} has no time")
    return values, zone


def to_seconds(times: np.ndarray) -> np.ndarray:
    return times.view(np.int64) / 1e6 if times.dtype.kind == "M" else times


def estimate_longest_step(steps: np.ndarray) -> float:
    """Return the longest time step that is not a hole."""
    return HOLE_FACTOR * float(np.quantile(steps[steps > 0], 0.9)) if (steps > 0).any() else np.inf


def is_newest_first(times: np.ndarray) -> bool:
    return 2 * np.count_nonzero(times[1:] < times[:-1]) > np.count_nonzero(times[1:] != times[:-1])


class Timeline:
    """A stream's times. A row is contiguous unless time has run back, or on by more than `longest_step`."""

    def __init__(self, longest_step: float, kind: str | None = None, latest: float = np.nan) -> None:
        self.longest_step, self.kind, self.latest = longest_step, kind, latest
        self.zone: Any = None
        self.is_pandas = False

    def create_stamps(self, times: Any, n_rows: int) -> np.ndarray | None:
        """Return (n_rows, 2) int64: each time's eight bytes (its tick), and whether the row is contiguous."""
        values = self._read_times(times, n_rows)
        return None if values is None else self._stamp_values(values)

    def create_oldest_first_stamps(self, times: Any, n_rows: int) -> tuple[np.ndarray | None, bool]:
        """Return the stamps, and whether they are for the rows in reverse because those came newest first."""
        if (values := self._read_times(times, n_rows)) is None:
            return None, False
        is_reversed = n_rows > 1 and is_newest_first(values)
        return self._stamp_values(values[::-1] if is_reversed else values), is_reversed

    def _read_times(self, times: Any, n_rows: int) -> np.ndarray | None:
        values, zone = (None, None) if times is None else read_times(times, n_rows)
        kind = ROWS if values is None else DATES if values.dtype.kind == "M" else NUMBERS
        if self.kind not in (None, kind):
            raise ValueError(f"this stream began with {self.kind}, and cannot go on with {kind}")
        self.kind, self.zone = kind, zone
        self.is_pandas = times is not None and (hasattr(times, "to_numpy") or hasattr(times[0], "to_numpy"))
        return values

    def _stamp_values(self, values: np.ndarray) -> np.ndarray:
        seconds = np.concatenate([[self.latest], to_seconds(values)])
        steps, self.latest = seconds[1:] - seconds[:-1], float(seconds[-1])
        stamps = np.empty((len(values), 2), np.int64)
        stamps[:, 0], stamps[:, 1] = values.view(np.int64), (steps >= 0) & (steps <= self.longest_step)
        return stamps

    def decode_tick(self, tick: int) -> Any:
        """Return the time that a tick stands for, in the caller's form."""
        if self.kind != DATES:
            return tick if self.kind == ROWS else float(np.int64(tick).view(float))
        if self.is_pandas:
            return sys.modules["pandas"].Timestamp(tick, unit="us", tz=self.zone)
        if self.zone:
            return datetime.fromtimestamp(tick / 1e6, self.zone)
        return np.datetime64(tick, "us")
