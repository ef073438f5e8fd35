"""Draws a Chart on matplotlib axes."""

from typing import Any

import numpy as np
lazy from matplotlib import dates, pyplot
lazy from matplotlib.axes import Axes

from itnet.plot.chart import DATE_LABELS, GRID_COLOUR, INCHES_PER_DATE, Band, Bars, Chart, Line, Mark, Points, Spans


def draw_chart(chart: Chart, ax: Axes | None) -> Axes:
    """Draw on `ax`, or on new axes, and return them."""
    if ax is None:
        ax = pyplot.subplots(layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    origin = dates.date2num(np.datetime64(0, "s")) if chart.x.is_date else 0.0
    if chart.x.is_date:
        max_ticks = max(7, int(ax.bbox.width / ax.figure.dpi / INCHES_PER_DATE))
        locator = dates.AutoDateLocator(minticks=3, maxticks=max_ticks)
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, **DATE_LABELS))
        ax.xaxis_date()
    artists = {mark.label: _draw_mark(ax, mark, origin) for mark in chart.marks}
    ax.set(xlabel=_escape_text(chart.x.label), ylabel=_escape_text(chart.y.label))
    if chart.y.is_log:
        ax.set_yscale("log")
        ax.yaxis.set_major_formatter("{x:g}")
        ax.minorticks_off()
    if chart.y.categories is not None:
        ax.set_yticks(range(len(chart.y.categories)), [_escape_text(label) for label in chart.y.categories])
    if chart.x.limits:
        ax.set_xlim(chart.x.limits[0] + origin, chart.x.limits[1] + origin)
    if chart.y.limits:
        ax.set_ylim(*chart.y.limits)
    if chart.has_grid:
        ax.grid(axis="y", color=GRID_COLOUR)
        ax.set_axisbelow(True)
    if labels := list(chart.legend):
        handles = [artists[label] for label in labels]
        ax.legend(handles, labels, loc="lower left", bbox_to_anchor=(0, 1), ncols=7, frameon=False, borderaxespad=0)
    return ax


def _draw_mark(ax: Axes, mark: Mark, origin: float) -> Any:
    """Return its handle for the legend."""
    style: dict[str, Any] = {"color": mark.colour, "alpha": mark.opacity, "label": mark.label or None}
    match mark:
        case Line(x, y, width, is_dashed, is_on_top):
            return ax.plot(x + origin, y, "--" if is_dashed else "-", linewidth=width, zorder=2 + is_on_top, **style)[0]
        case Points(x, y):
            return ax.plot(x + origin, y, "o", markersize=3, markeredgewidth=0, **style)[0]
        case Band(x, low, high):
            return ax.fill_between(x + origin, low, high, linewidth=0, **style)
        case Spans(spans, extent, is_relative):
            transform = ax.get_xaxis_transform() if is_relative else ax.transData
            shifted = [(start + origin, length) for start, length in spans]
            return ax.broken_barh(shifted, extent, transform=transform, linewidth=0, **style)
        case Bars(y, lengths, height, starts):
            return ax.barh(y, lengths, height, starts, **style)
    raise TypeError(f"unknown kind of mark: {type(mark).__name__}")


def _escape_text(text: str) -> str:
    return text.replace("$", r"\$")  # matplotlib would read it as mathtext
