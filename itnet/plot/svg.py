"""Writes a Chart as SVG. Importing matplotlib and drawing a report with it would take longer than fitting its model."""

import html
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from itnet.plot import chart as charts
from itnet.plot.chart import Axis, Band, Bars, Chart, FloatArray, Line, Mark, Points, Spans
from itnet.plot.ticks import Ticks, select_date_ticks, select_log_ticks, select_number_ticks

# Lengths are in tenths of a point, so that integers are precise enough.
INCH = 720
FONT_SIZE, CHARACTER_WIDTH = 85, 48
TOP_MARGIN, RIGHT_MARGIN, BOTTOM_MARGIN = 216, 144, 324
TICK_LENGTH, SWATCH_LENGTH = 35, 160
INCHES_PER_ROW = 0.25  # between the ticks of a vertical axis
MAX_COORDINATE = 1e6
MAX_LIMIT, MIN_RELATIVE_RANGE = 1e300, 1e-12
TICK_COLOUR = "#55626d"


class Scale(NamedTuple):
    """Maps an axis's values, or their logarithms, from `limits` to the coordinates `start` and `stop`."""

    limits: tuple[float, float]
    start: float
    stop: float
    is_log: bool = False

    def transform(self, values: ArrayLike) -> FloatArray:
        with np.errstate(all="ignore"):
            positions = np.log10(values) if self.is_log else np.asarray(values, float)
            fractions = (positions - self.limits[0]) / (self.limits[1] - self.limits[0])
            return np.rint(self.start + fractions * (self.stop - self.start)).clip(-MAX_COORDINATE, MAX_COORDINATE)


def render_svg(chart: Chart, width: float, height: float, left_margin: float = 0.8, has_legend: bool = True) -> str:
    """Return an SVG document. Sizes are in inches. Text stays text, so the browser's fonts draw any script."""
    width, height, left = round(width * INCH), round(height * INCH), round(left_margin * INCH)
    right, bottom = width - RIGHT_MARGIN, height - BOTTOM_MARGIN
    x_values, y_values = zip(([], []), *map(_list_coordinates, chart.marks))
    x = _create_scale(chart.x, np.concatenate(x_values), left, right)
    y = _create_scale(chart.y, np.concatenate(y_values), bottom, TOP_MARGIN)
    marks = sorted(chart.marks, key=lambda mark: (isinstance(mark, Line), getattr(mark, "is_on_top", False)))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width / 10}pt" height="{height / 10}pt" '
        f'viewBox="0 0 {width} {height}" font-family="system-ui, sans-serif" font-size="{FONT_SIZE}">',
        f'<clipPath id="area"><path d="M{left} {TOP_MARGIN}H{right}V{bottom}H{left}z"/></clipPath>',
        *_render_axes(chart, x, y),
        '<g clip-path="url(#area)" stroke-linejoin="round">',
        *(_render_mark(mark, x, y) for mark in marks),
        "</g>",
        *(_render_legend(chart, left) if has_legend else ()),
        "</svg>",
    ]
    return "\n".join(parts)


def _list_coordinates(mark: Mark) -> tuple[ArrayLike, ArrayLike]:
    """Return the x and the y values that automatic limits must include."""
    match mark:
        case Line(x, y) | Points(x, y):
            return x, y
        case Band(x, low, high):
            return x, np.append(low, high)
        case Bars(y, lengths, _, starts):
            return np.append(starts, starts + lengths), y
    return [], []


def _create_scale(axis: Axis, values: FloatArray, start: float, stop: float) -> Scale:
    values = np.log10(values) if axis.is_log else values
    first = values[np.isfinite(values)][:1].sum()
    limits = axis.limits or charts.compute_limits(values) or (first, first)
    low, high = np.clip(limits, -MAX_LIMIT, MAX_LIMIT).tolist()
    if abs(high - low) <= MIN_RELATIVE_RANGE * abs(low) + 1 / MAX_LIMIT:
        padding = max(1, MIN_RELATIVE_RANGE**0.5 * abs(low))
        low, high = low - padding, high + padding
    return Scale((low, high), start, stop, axis.is_log)


def _select_ticks(axis: Axis, scale: Scale, inches_per_tick: float) -> tuple[Ticks, list[float]]:
    """Return the ticks and their coordinates."""
    if axis.categories is not None:
        ticks = Ticks(list(range(len(axis.categories))), list(axis.categories))
    else:
        select = select_date_ticks if axis.is_date else select_log_ticks if axis.is_log else select_number_ticks
        ticks = select(*scale.limits, max(2, int(abs(scale.stop - scale.start) / INCH / inches_per_tick)))
    return ticks, scale._replace(is_log=False).transform(ticks.positions).tolist()


def _render_axes(chart: Chart, x: Scale, y: Scale) -> Iterator[str]:
    x_ticks, columns = _select_ticks(chart.x, x, charts.INCHES_PER_DATE)
    y_ticks, rows = _select_ticks(chart.y, y, INCHES_PER_ROW)
    if chart.has_grid:
        yield _render_stroke("".join(f"M{x.start} {row:.0f}H{x.stop}" for row in rows), charts.GRID_COLOUR, 0.8)
    path = f"M{x.start} {y.stop}V{y.start}H{x.stop}"
    path += "".join(f"M{column:.0f} {y.start}v{TICK_LENGTH}" for column in columns)
    path += "".join(f"M{x.start} {row:.0f}h-{TICK_LENGTH}" for row in rows)
    yield _render_stroke(path, charts.GREY, 0.8)
    yield f'<g fill="{TICK_COLOUR}">'
    for column, label in zip(columns, x_ticks.labels):
        yield _render_text(label, column, y.start + 1.2 * FONT_SIZE)
    for row, label in zip(rows, y_ticks.labels):
        yield _render_text(label, x.start - 2 * TICK_LENGTH, row, "end")
    yield _render_text(x_ticks.context, x.stop, y.start + 2.7 * FONT_SIZE, "end")
    yield "</g>"
    yield _render_text(chart.x.label, (x.start + x.stop) / 2, y.start + 2.7 * FONT_SIZE)
    labels_width = CHARACTER_WIDTH * max(map(len, y_ticks.labels), default=0)
    column = max(x.start - labels_width - 2 * FONT_SIZE, 0.7 * FONT_SIZE)
    yield f'<g transform="rotate(-90)">{_render_text(chart.y.label, -(y.start + y.stop) / 2, column)}</g>'


def _render_legend(chart: Chart, left: int) -> Iterator[str]:
    row = TOP_MARGIN - FONT_SIZE
    for label, mark in chart.legend.items():
        match mark:
            case Line():
                yield _render_line(f"M{left} {row}h{SWATCH_LENGTH}", mark)
            case Points():
                yield _render_dots(f"M{left + SWATCH_LENGTH - 30} {row}h0", mark, 6)
            case _:
                yield _render_fill(f"M{left} {row - 30}h{SWATCH_LENGTH}v60H{left}z", mark)
        yield _render_text(label, left + SWATCH_LENGTH + CHARACTER_WIDTH, row, "start")
        left += SWATCH_LENGTH + CHARACTER_WIDTH * (len(label) + 3)


def _render_mark(mark: Mark, x: Scale, y: Scale) -> str:
    match mark:
        case Line():
            parts = _split_at_nan(x.transform(mark.x), y.transform(mark.y))
            return _render_line("".join(f"M{_format_points(part)}" for part in parts), mark)
        case Points():  # each is a path of its own, so that their opacities add up
            points = [*part.tolist() for part in _split_at_nan(x.transform(mark.x), y.transform(mark.y))]
            return "".join(_render_dots(f"M{column} {row}h0", mark, 3) for column, row in points)
        case Band():
            parts = _split_at_nan(x.transform(mark.x), y.transform(mark.low), y.transform(mark.high))
            outlines = (np.vstack([part[:, :2], part[::-1, ::2]]) for part in parts)
            return _render_fill("".join(f"M{_format_points(outline)}z" for outline in outlines), mark)
        case Spans():
            starts, widths = np.reshape(mark.x, (-1, 2)).T
            y = y._replace(limits=(0, 1)) if mark.is_relative else y
            edges = np.broadcast_arrays(starts, starts + widths, mark.y[0], sum(mark.y))
        case Bars():
            half = mark.height / 2
            edges = np.broadcast_arrays(mark.starts, mark.starts + mark.lengths, mark.y - half, mark.y + half)
    boxes = [*part.tolist() for part in _split_at_nan(*x.transform(edges[:2]), *y.transform(edges[2:]))]
    return _render_fill("".join(f"M{x0} {y0}H{x1}V{y1}H{x0}z" for x0, x1, y0, y1 in boxes), mark)


def _split_at_nan(*coordinates: FloatArray) -> list[np.ndarray]:
    """Return each run of points without NaN, as integers of the shape (n_points, n_coordinates)."""
    points = np.column_stack(coordinates)
    edges = np.flatnonzero(np.diff(~np.isnan(points).any(axis=1), prepend=False, append=False))
    return [points[start:stop].astype(int) for start, stop in edges.reshape(-1, 2)]


def _format_points(points: np.ndarray) -> str:
    return " ".join(map(str, points.ravel().tolist()))


def _render_stroke(path: str, colour: str, width: float, attributes: str = "") -> str:
    return f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="{10 * width:g}"{attributes}/>'


def _render_line(path: str, line: Line) -> str:
    style = ' stroke-dasharray="44 20"' if line.is_dashed else ' stroke-linecap="round"'
    return _render_stroke(path, line.colour, line.width, style)


def _render_dots(path: str, mark: Mark, diameter: float) -> str:
    return _render_stroke(path, mark.colour, diameter, f' stroke-linecap="round" opacity="{mark.opacity}"')


def _render_fill(path: str, mark: Mark) -> str:
    return f'<path d="{path}" fill="{mark.colour}" opacity="{mark.opacity}"/>'


def _render_text(text: str, x: float, y: float, anchor: str = "middle") -> str:
    """`y` is the middle of the line."""
    return f'<text x="{x:.0f}" y="{y + 0.35 * FONT_SIZE:.0f}" text-anchor="{anchor}">{html.escape(text)}</text>'
