"""Plots of all sensors at once: how healthy each is, and when each went wrong."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy from matplotlib.axes import Axes

from itnet.plot import chart
from itnet.plot.axes import draw_chart
from itnet.plot.chart import AMBER, DARK_GREY, GREY, RED, Axis, Bars, Chart, Spans
from itnet.runtime.monitoring.results import Findings

_PLANT_LABEL = "(whole plant)"
# In drawing order: brief kinds are drawn last, over the lasting ones.
_KIND_COLOURS = {
    "missing": GREY,
    "frozen": "#6a51c4",
    "bias": RED,
    "drift": "#c2479b",
    "process": AMBER,
    "stale": "#8c6d46",
    "spike": DARK_GREY,
}


def health(findings: Findings, *, top: int = 20, names: Sequence[Any] | None = None, ax: Axes | None = None) -> Axes:
    """Plot the fraction of faulty and of missing readings of the `top` least healthy sensors.

    Parameters
    ----------
    findings : Findings
        The result of ``monitor.check(X)``.
    top : int, default=20
        How many sensors to show.
    names : list, default=None
        The sensors' names, for arrays.
    ax : Axes, default=None
        The axes to draw on; None creates them.
    """
    sensor_names = chart.get_sensor_names(findings.faulty, names)
    faulty, missing = (100 * np.asarray(cells).mean(axis=0) for cells in (findings.faulty, findings.missing))
    worst = np.argsort(-(faulty + missing), kind="stable")[:top]
    lanes = np.arange(len(worst))
    marks = [
        Bars(lanes, faulty[worst], colour=RED, label="faulty"),
        Bars(lanes, missing[worst], starts=faulty[worst], colour=GREY, label="missing"),
    ]
    y_axis = chart.create_category_axis([chart.format_label(sensor_names[column]) for column in worst])
    return draw_chart(Chart(Axis("% of readings"), y_axis, marks), ax)


def timeline(
    findings: Findings,
    *,
    top: int = 20,
    times: ArrayLike | None = None,
    names: Sequence[Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the events in one lane per sensor, with the sensor that has the most severe event first.

    Parameters
    ----------
    findings : Findings
        The result of ``monitor.check(X)``.
    top : int, default=20
        How many lanes to show.
    times : array, default=None
        One timestamp per row. By default, a DataFrame's dates or else row indices.
    names : list, default=None
        The sensors' names, for arrays.
    ax : Axes, default=None
        The axes to draw on; None creates them.
    """
    return draw_chart(create_timeline_chart(findings, top, times, names), ax)


def create_timeline_chart(findings: Findings, top: int, times: ArrayLike | None, names: Sequence[Any] | None) -> Chart:
    x_axis, x = chart.create_time_axis(findings.score, times, margin=0.005)
    lanes: dict[Any, dict[str, list[slice]]] = defaultdict(lambda: defaultdict(list))
    for event in sorted(findings.events, key=lambda event: (event.kind == "missing", -event.severity)):
        is_plant_wide = event.kind in ("process", "stale") or not event.sensors
        for name in [_PLANT_LABEL] if is_plant_wide else event.sensors:
            lanes[name][event.kind].append(slice(max(event.start_row, 0), event.end_row + 1))
    shown, marks = list(lanes)[:top], []
    for kind, colour in _KIND_COLOURS.items():
        for lane, name in enumerate(shown):
            if kind in lanes[name]:
                is_marked = np.zeros(len(x), bool)
                for rows in lanes[name][kind]:
                    is_marked[rows] = True
                marks.append(Spans(chart.compute_spans(x, is_marked), (lane - 0.35, 0.7), colour=colour, label=kind))
    labels = [names[name] if names is not None and isinstance(name, int) else name for name in shown]
    y_axis = chart.create_category_axis([chart.format_label(label, 24) for label in labels])
    return Chart(x_axis, y_axis, marks, has_grid=True)
