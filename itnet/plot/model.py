"""Plots of the model itself: where the rows lie on it, and how well it fits them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
lazy from matplotlib.axes import Axes

from itnet.plot import chart
from itnet.plot.axes import draw_chart
from itnet.plot.chart import AMBER, BLUE, GREY, RED, Axis, Bars, Chart, FloatArray, Points
from itnet.runtime import Reducer
from itnet.runtime.monitoring.results import Findings, Status

_MAX_POINTS = 1_200
_MAX_CELLS = 400_000


class UnexplainedVariance(NamedTuple):
    """The fraction of each sensor's variance that the net, and PCA with as many components, leave unexplained."""

    net: FloatArray
    pca: FloatArray
    n_components: int


def latent_map(findings: Findings, *, ax: Axes | None = None) -> Axes:
    """Plot a sample of the rows by their first two components, coloured by the monitor's verdict.

    The axes leave out the few rows that lie far from all others.

    Parameters
    ----------
    findings : Findings
        The result of ``monitor.check(X)``.
    ax : Axes, default=None
        The axes to draw on; None creates them.
    """
    return draw_chart(create_latent_chart(findings), ax)


def create_latent_chart(findings: Findings) -> Chart:
    status = np.asarray(findings.status)
    is_abnormal = np.isin(status, [Status.PROCESS, Status.STALE])
    groups = [
        ("normal", BLUE, status == Status.HEALTHY),
        ("with a bad sensor", RED, status == Status.SENSOR),
        ("abnormal", AMBER, is_abnormal),
    ]
    samples = [np.flatnonzero(is_member) for _, _, is_member in groups]
    samples = [_subsample_rows(rows, max(100, _MAX_POINTS * len(rows) // len(status))) for rows in samples]
    rows = np.concatenate(samples)
    if not rows.size:
        return Chart(Axis(), Axis(), [])
    latent = np.asarray(findings.take(rows).latent)
    # With one component, the other axis is the row.
    x, y = (latent[:, 0], latent[:, 1]) if latent.shape[1] > 1 else (rows, latent[:, 0])
    marks = [
        Points(x[shown], y[shown], colour=colour, opacity=0.5, label=label)
        for label, colour, is_member in groups
        if (shown := is_member[rows]).any()
    ]
    labels = ("component 1", "component 2") if latent.shape[1] > 1 else ("row", "component 1")
    return Chart(Axis(labels[0], _compute_robust_limits(x)), Axis(labels[1], _compute_robust_limits(y)), marks)


def _compute_robust_limits(coordinates: FloatArray) -> tuple[float, float] | None:
    """A few rows far from the manifold must not determine the axis limits."""
    finite = coordinates[np.isfinite(coordinates)]
    low, high = np.percentile(finite, [2, 98]) if finite.size else (0, 0)
    return chart.compute_limits(finite.clip(low - (high - low) / 2, high + (high - low) / 2), 0.04)


def fit_quality(
    model: Any, X: Any, *, top: int = 12, names: Sequence[Any] | None = None, ax: Axes | None = None
) -> Axes:
    """Plot the variance that the net leaves unexplained beside PCA's: overall, and for the sensors fitted worst.

    Parameters
    ----------
    model : ITNet, SensorMonitor, or the frozen model of either
        A fitted model.
    X : array or DataFrame
        Healthy rows. PCA is fitted on these same rows. Angles are left out, since they wrap and PCA does not.
    top : int, default=12
        How many sensors to show.
    names : list, default=None
        The sensors' names, for a model that was fitted on an array.
    ax : Axes, default=None
        The axes to draw on; None creates them.
    """
    return draw_chart(create_fit_quality_chart(model, X, top, names), ax)


def create_fit_quality_chart(model: Any, X: Any, top: int, names: Sequence[Any] | None) -> Chart:
    frozen = getattr(model, "model_", model)
    reducer = getattr(frozen, "reducer", frozen)
    unexplained = _compute_unexplained_variance(reducer, reducer.columns.read(X).values)
    sensor_names = names or reducer.columns.names or range(reducer.columns.count)
    non_constant = np.flatnonzero(np.isfinite(unexplained.net))
    worst = non_constant[np.argsort(-(unexplained.net + unexplained.pca)[non_constant], kind="stable")[:top]]
    positions, marks = np.arange(len(worst) + 1), []
    net_label = "IT-net" if reducer.net.n_hidden else "this model"
    for offset, fractions, colour, label in [
        (-0.19, unexplained.net, BLUE, net_label),
        (0.19, unexplained.pca, GREY, "PCA"),
    ]:
        overall = fractions[non_constant].mean() if non_constant.size else np.nan
        lengths = 100 * np.r_[overall, fractions[worst]]
        marks.append(Bars(positions + offset, lengths, 0.38, colour=colour, label=f"{label}: {overall:.1%}"))
    longest = float(np.fmax.reduce([*bars.lengths for bars in marks], initial=0))
    x_axis = Axis(f"% of variance unexplained by {unexplained.n_components} components", (0, 1.05 * longest or 1))
    labels = ["all sensors", *(chart.format_label(sensor_names[column], 20) for column in worst)]
    return Chart(x_axis, chart.create_category_axis(labels), marks)


def _compute_unexplained_variance(reducer: Reducer, values: np.ndarray) -> UnexplainedVariance:
    rows = values[_subsample_rows(np.arange(len(values)), max(500, _MAX_CELLS // values.shape[1]))].astype(float)
    rows[:, reducer.angles.columns] = np.nan
    fitted = reducer.reconstruct(rows)
    is_projected = ~np.isnan(fitted).all(axis=1)
    if not is_projected.any():
        raise ValueError("no row of X has enough observed values to evaluate the fit")
    rows, fitted = np.ma.masked_invalid(rows[is_projected]), np.ma.masked_invalid(fitted[is_projected])
    centre, std = rows.mean(axis=0), np.ma.masked_equal(rows.std(axis=0) * (rows.ptp(axis=0) > 0), 0)
    scaled = (rows - centre) / std
    # Impute missing values with the network, so that they do not penalize PCA.
    complete = np.ma.where(scaled.mask, (fitted - centre) / std, scaled).filled(0)
    complete[:, reducer.angles.columns] = 0
    directions = np.linalg.svd(complete, full_matrices=False)[2][: reducer.net.n_inputs]
    errors = (rows - fitted) / std, scaled - complete @ directions.T @ directions
    net, pca = ((error**2).mean(axis=0).filled(np.nan) for error in errors)
    return UnexplainedVariance(net, pca, reducer.net.n_inputs)


def _subsample_rows(rows: np.ndarray, count: int) -> np.ndarray:
    """Return at most `count` of `rows`. Random selection avoids aliasing with periodic data."""
    return rows if len(rows) <= count else np.sort(np.random.default_rng(0).choice(rows, count, replace=False))
