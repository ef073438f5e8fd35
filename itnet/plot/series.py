"""Plots along time: one sensor against its estimate, and the control chart."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy from matplotlib.axes import Axes

from itnet.plot import chart
from itnet.plot.axes import draw_chart
from itnet.plot.chart import BLUE, DARK_GREY, RED, Axis, Chart, Line, Spans
from itnet.runtime.monitoring.results import Findings


def sensor(
    findings: Findings,
    X: Any,
    name: Any,
    *,
    rows: slice | None = None,
    difference: bool = False,
    times: ArrayLike | None = None,
    names: Sequence[Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot one sensor's readings against their estimate from the other sensors, with a band of two standard deviations.

    Parameters
    ----------
    findings : Findings
        The result of ``monitor.check(X)``.
    X : array or DataFrame
        The readings that were checked.
    name : str or int
        The sensor's name or, for arrays, its column index.
    rows : slice, default=None
        Show only these rows.
    difference : bool, default=False
        Plot the reading minus the estimate, which shows small faults in a long record.
    times : array, default=None
        One timestamp per row. By default, a DataFrame's dates or else row indices.
    names : list, default=None
        The sensors' names, for arrays.
    ax : Axes, default=None
        The axes to draw on; None creates them.
    """
    return draw_chart(create_sensor_chart(findings, X, name, rows, difference, times, names), ax)


def create_sensor_chart(
    findings: Findings,
    X: Any,
    name: Any,
    rows: slice | None,
    difference: bool,
    times: ArrayLike | None,
    names: Sequence[Any] | None,
) -> Chart:
    sensor_names = chart.get_sensor_names(findings.expected, names)
    tables = findings.contributions if difference else X, findings.expected, findings.std, findings.faulty
    measured, expected, std, faulty = (chart.get_column(table, name, sensor_names, rows) for table in tables)
    if difference:
        measured, expected = measured * std, np.zeros_like(expected)
    x_axis, x = chart.create_time_axis(findings.score, times, rows)
    band, fault_spans = chart.create_band(x, expected, 2 * std), chart.compute_spans(x, faulty > 0)
    marks = [
        band,
        chart.create_line(x, measured, colour=DARK_GREY, label="measured", is_on_top=True),
        chart.create_line(x, expected, colour=BLUE, label="expected, with its 95% band"),
        Spans(fault_spans, (0, 1), True, colour=RED, opacity=0.16, label="faulty"),
        Spans(fault_spans, (0.96, 0.04), True, colour=RED),
    ]
    # A band that is wide in a few rows would flatten the lines.
    limits = chart.compute_limits(np.concatenate([measured, expected, band.low, band.high]))
    if limits and (line_limits := chart.compute_limits(np.append(measured, expected), 0)):
        low, high = line_limits
        padding = max((high - low) / 4, 3 * float(np.median(np.nan_to_num(std))))
        limits = max(limits[0], low - padding), min(limits[1], high + padding)
    return Chart(x_axis, Axis("measured - expected" if difference else chart.format_label(name, 24), limits), marks)


def control_chart(findings: Findings, *, times: ArrayLike | None = None, ax: Axes | None = None) -> Axes:
    """Plot each row's score as a multiple of the alarm limit.

    Where many rows fall on one pixel, the highest is drawn.

    Parameters
    ----------
    findings : Findings
        The result of ``monitor.check(X)``.
    times : array, default=None
        One timestamp per row. By default, a DataFrame's dates or else row indices.
    ax : Axes, default=None
        The axes to draw on; None creates them.
    """
    return draw_chart(create_control_chart(findings, times), ax)


def create_control_chart(findings: Findings, times: ArrayLike | None) -> Chart:
    x_axis, x = chart.create_time_axis(findings.score, times)
    ratio = np.clip(np.asarray(findings.score, float) / np.asarray(findings.limit), 1e-2, 1e9)
    binned_x, _, highest = chart.compute_envelope(x, ratio, ratio)
    score = Line(binned_x, highest, 0.8, colour=BLUE, label="score")
    limit = Line(x[[0, -1]], np.ones(2), 1.2, is_dashed=True, colour=RED, label="alarm limit")
    return Chart(x_axis, Axis("score / limit", is_log=True), [score, limit])
