"""A plot of one sensor with its filled gaps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy from matplotlib.axes import Axes

from itnet.plot import chart
from itnet.plot.axes import draw_chart
from itnet.plot.chart import BLUE, DARK_GREY, Axis, Chart


def filled_gaps(
    X: Any,
    filled: Any,
    std: Any,
    name: Any,
    *,
    rows: slice | None = None,
    times: ArrayLike | None = None,
    names: Sequence[Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot one sensor's readings, and the estimates in its gaps with their 95% band.

    Parameters
    ----------
    X : array or DataFrame
        The readings, with NaN in the gaps.
    filled : array or DataFrame
        The estimates from ``imputer.impute(X, return_std=True)``.
    std : array or DataFrame
        Their standard deviations.
    name : str or int
        The sensor's name or, for arrays, its column index.
    rows : slice, default=None
        Show only these rows.
    times : array, default=None
        One timestamp per row. By default, a DataFrame's dates or else row indices.
    names : list, default=None
        The sensors' names, for arrays.
    ax : Axes, default=None
        The axes to draw on; None creates them.
    """
    if not np.shape(X) == np.shape(filled) == np.shape(std):
        raise ValueError(f"filled and std have shapes {np.shape(filled)} and {np.shape(std)}; expected {np.shape(X)}")
    sensor_names = chart.get_sensor_names(X, names)
    measured, estimates, deviations = (chart.get_column(table, name, sensor_names, rows) for table in (X, filled, std))
    x_axis, x = chart.create_time_axis(X, times, rows)
    # Each filled stretch is drawn from the reading before it to the reading after it.
    estimates = np.where(np.convolve(np.isnan(measured), [1, 1, 1])[1:-1] > 0, estimates, np.nan)
    marks = [
        chart.create_band(x, estimates, 1.96 * deviations),
        chart.create_line(x, measured, colour=DARK_GREY, label="measured", is_on_top=True),
        chart.create_line(x, estimates, colour=BLUE, label="filled, with its 95% band"),
    ]
    return draw_chart(Chart(x_axis, Axis(chart.format_label(name, 24)), marks), ax)
