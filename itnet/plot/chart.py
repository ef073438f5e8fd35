"""A chart as plain data, which `itnet.plot.axes` draws with matplotlib and `itnet.plot.svg` writes without it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from itnet.runtime.times import read_times, to_seconds

type FloatArray = NDArray[np.float64]

DARK_GREY, BLUE, RED, AMBER, GREY = "#22303c", "#1f77b4", "#d1352b", "#e69f00", "#9aa5ae"
GRID_COLOUR = "#e8ecef"
N_BINS = 500  # about one per pixel
SECONDS_PER_DAY = 86_400
INCHES_PER_DATE = 0.6
# For ticks that are years, months, days, hours, minutes and seconds apart.
DATE_LABELS: dict[str, Any] = {
    "formats": ["%Y", "%b", "%d %b", "%H:%M", "%H:%M", "%H:%M:%S"],
    "zero_formats": ["", "%Y", "%d %b", "%d %b", "%H:%M", "%H:%M:%S"],
    "offset_formats": ["", "%Y", "%Y", "%d %b %Y", "%d %b %Y", "%d %b %Y"],
}


@dataclass(frozen=True)
class Axis:
    """`limits` are None to span the data. Dates are days since 1970. `categories` name 0, 1, ... from the top."""

    label: str = ""
    limits: tuple[float, float] | None = None
    is_date: bool = False
    is_log: bool = False
    categories: Sequence[str] | None = None


@dataclass(frozen=True, kw_only=True)
class Mark:
    """Each distinct `label` gets one entry in the legend."""

    colour: str
    label: str = ""
    opacity: float = 1.0


@dataclass(frozen=True)
class Line(Mark):
    """NaN breaks the line. `width` is in points."""

    x: FloatArray
    y: FloatArray
    width: float = 0.9
    is_dashed: bool = False
    is_on_top: bool = False


@dataclass(frozen=True)
class Points(Mark):
    x: FloatArray
    y: FloatArray


@dataclass(frozen=True)
class Band(Mark):
    x: FloatArray
    low: FloatArray
    high: FloatArray


@dataclass(frozen=True)
class Spans(Mark):
    """Rectangles with a (start, width) each in x, and one (start, height) in y: of the plot area if `is_relative`."""

    x: Sequence[tuple[float, float]]
    y: tuple[float, float]
    is_relative: bool = False


@dataclass(frozen=True)
class Bars(Mark):
    """Horizontal bars, centred on `y`."""

    y: FloatArray
    lengths: FloatArray
    height: float = 0.8
    starts: FloatArray | float = 0.0


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    marks: Sequence[Mark]
    has_grid: bool = False

    @property
    def legend(self) -> dict[str, Mark]:
        return {mark.label: mark for mark in self.marks if mark.label}


def format_label(name: object, max_length: int = 40) -> str:
    """Return `name` as printable text of at most `max_length` characters."""
    text = "".join(character if character.isprintable() else " " for character in str(name))
    if len(text) > max_length:
        # Tags differ most at their ends.
        text = f"{text[: max_length // 3]}…{text[max_length // 3 + 1 - max_length :]}"
    return text


def get_sensor_names(table: Any, names: Sequence[Any] | None = None) -> list[Any]:
    """Return `names` if given, else the columns of a DataFrame, else the column indices."""
    return list(getattr(table, "columns", range(table.shape[1])) if names is None else names)


def get_column(table: Any, name: Any, sensor_names: list[Any], rows: slice | None) -> FloatArray:
    if name not in sensor_names:
        raise ValueError(f"no sensor is named {name!r}")
    if hasattr(table, "columns"):
        return table[name].to_numpy(float, na_value=np.nan)[rows or slice(None)]
    return np.asarray(table)[rows or slice(None), sensor_names.index(name)].astype(float)


def create_time_axis(
    table: Any, times: ArrayLike | None, rows: slice | None = None, margin: float = 0.0
) -> tuple[Axis, FloatArray]:
    """Return an axis of `times`, a DataFrame's dates or row indices that spans `rows` of `table`, and their x."""
    index: Any = getattr(table, "index", None)
    if times is None and hasattr(index, "tz_localize"):
        times = index.tz_localize(None)
    values = np.arange(len(table), dtype=float) if times is None else read_times(times, len(table))[0]
    is_date = values.dtype.kind == "M"
    # Keep x non-decreasing when a clock is set back.
    x = np.maximum.accumulate(to_seconds(values) / SECONDS_PER_DAY if is_date else values)[rows or slice(None)]
    return Axis("row" if times is None else "", compute_limits(x, margin), is_date), x


def create_category_axis(labels: Sequence[str]) -> Axis:
    return Axis(limits=(max(len(labels), 1) - 0.5, -0.5), categories=labels)


def compute_limits(values: FloatArray, margin: float = 0.05) -> tuple[float, float] | None:
    """Return the range of the finite `values`, widened by the fraction `margin`. None if they have no range."""
    finite = values[np.isfinite(values)]
    low, high = float(finite.min(initial=np.inf)), float(finite.max(initial=-np.inf))
    return (low - margin * (high - low), high + margin * (high - low)) if 0 < high - low < np.inf else None


def compute_envelope(x: FloatArray, low: FloatArray, high: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Downsample to the minimum and maximum in each bin of x, which preserves spikes. Insert NaN where x jumps."""
    if len(x) > 2 * N_BINS:
        starts = np.unique(np.searchsorted(x, np.linspace(x[0], x[-1], N_BINS, endpoint=False)))
        x, low, high = x[starts], np.fmin.reduceat(low, starts), np.fmax.reduceat(high, starts)
    steps = np.diff(x)
    breaks = np.flatnonzero(steps > 5 * np.median(steps[steps > 0])) + 1 if np.any(steps) else np.array([], int)
    return np.insert(x, breaks, x[breaks]), np.insert(low, breaks, np.nan), np.insert(high, breaks, np.nan)


def create_line(x: FloatArray, y: FloatArray, **style: Any) -> Line:
    """Return a line, downsampled if it is long."""
    x, low, high = compute_envelope(x, y, y)
    return Line(np.repeat(x, 2), np.column_stack([low, high]).ravel(), **style)


def create_band(x: FloatArray, centre: FloatArray, margin: FloatArray) -> Band:
    return Band(*compute_envelope(x, centre - margin, centre + margin), colour=BLUE, opacity=0.2)


def compute_spans(x: FloatArray, is_marked: NDArray[np.bool_]) -> list[tuple[float, float]]:
    """Return the start and width of each marked interval, merged and widened so that all are visible."""
    length = x[-1] - x[0] or 1.0
    n_bins = max(1, min(N_BINS // 2, len(x) - 1))
    is_bin_marked = np.zeros(n_bins + 3, bool)
    is_bin_marked[1 + np.rint((x[is_marked] - x[0]) / length * n_bins).astype(int)] = True
    edges = x[0] + (np.flatnonzero(np.diff(is_bin_marked)) - 0.5) * length / n_bins
    return list(zip(edges[::2], edges[1::2] - edges[::2]))
