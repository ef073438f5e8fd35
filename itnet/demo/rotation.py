"""Figs. 1-5 and Table 1 of the output-rotation paper, on simulated sonar reverberation."""

import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import stats
from tqdm import tqdm
lazy from matplotlib.figure import Figure

from itnet.datasets import rotation_insensitive, rotation_sensitive, sonar_reverberation
from itnet.estimators.rotated_pca import RotatedPCA
from itnet.estimators.surrogate import Surrogate
from itnet.training.surrogate.tolerance import NOISE_STD, tolerance_to_error


class ExperimentSize(NamedTuple):
    n_train_rows: int
    n_test_rows: int
    n_epochs: int
    n_nets: int


FULL, QUICK = ExperimentSize(20_000, 10_000, 10_000, 7), ExperimentSize(1500, 1000, 1000, 3)
COMPONENTS = 50
PAPER_INTERVALS = {None: (6.57, 7.01), "random": (5.44, 5.57), "optimized": (6.00, 6.45)}


class Treatment(NamedTuple):
    """A row of Table 1. Errors are RMS on the test rows, in dB; `interval` is the 95% one for their mean."""

    rotation: str | None
    error: float
    interval: tuple[float, float]
    truncation: float
    tolerance: float


def compute_table_1(size: ExperimentSize) -> list[Treatment]:
    """As in the paper, the nets of a treatment share one rotation and differ in their initial weights."""
    X, Y = sonar_reverberation(size.n_train_rows, random_state=0)
    test = sonar_reverberation(size.n_test_rows, random_state=1)
    table = []
    for rotation in PAPER_INTERVALS:
        layer = RotatedPCA(COMPONENTS, rotation=rotation).fit(Y)
        net = Surrogate((40,), COMPONENTS, solver="rprop", loss="target", output="sigmoid", max_iter=size.n_epochs)
        seeds = tqdm(range(size.n_nets), f"rotation={rotation}", leave=False, disable=None)
        errors = [net.set_params(rotation=layer.rotation_, random_state=s).fit(X, Y).errors(*test) for s in seeds]
        data = np.array([error.data for error in errors])
        interval = stats.t.interval(0.95, size.n_nets - 1, data.mean(), stats.sem(data))
        table.append(Treatment(rotation, data.mean(), interval, errors[0].truncation, tolerance_to_error(layer, Y)))
    return table


def run_demo(output_directory: Path, full: bool = False) -> None:
    """Print Table 1, and draw the figures into `output_directory` if matplotlib is installed."""
    size = FULL if full else QUICK
    print(f"Table 1. RMS test error in dB of 30-40-{COMPONENTS} nets on simulated sonar reverberation")
    print("{:,} training rows, {:,} test rows, {:,} RPROP epochs, {} nets per treatment\n".format(*size))
    table = compute_table_1(size)
    row_format = "{:<11}{:>16}{:>8}{:>11}{:>18}{:>8}"
    print(row_format.format("rotation", "95% interval", "ratio", "tolerance", "paper's interval", "ratio"))
    for row in table:
        paper = PAPER_INTERVALS[row.rotation]
        measured = "({:.3f}, {:.3f})".format(*row.interval), f"{row.error / table[0].error:.2f}", f"{row.tolerance:.1f}"
        published = "({:.2f}, {:.2f})".format(*paper), f"{sum(paper) / sum(PAPER_INTERVALS[None]):.2f}"
        print(row_format.format(row.rotation or "none", *measured, *published))
    print(f"\nKeeping {COMPONENTS} components costs {table[0].truncation:.3f} dB. The paper's data is not public,")
    print("so compare the ratios to no rotation, not the errors. Tolerance is Eq. 8; lower is better.")
    if importlib.util.find_spec("matplotlib") is None:
        print("Install matplotlib to draw the figures.")
    else:
        print(f"Figs. 1-5 are in {draw_figures(Path(output_directory), size)}")


def draw_figures(output_directory: Path, size: ExperimentSize) -> Path:
    cross, ellipse = rotation_sensitive(400), rotation_insensitive(400)
    figure = Figure(figsize=(13, 8), layout="constrained")
    panels = figure.subplot_mosaic("125;345")
    drawings: list[tuple[str, Callable[[Any, np.ndarray], None], np.ndarray]] = [
        ("A set that is sensitive to rotation", _draw_targets, cross),
        ("Its tolerance to error", _draw_tolerance, cross),
        ("A set that is not", _draw_targets, ellipse),
        ("Its tolerance to error", _draw_tolerance, ellipse),
        ("Simulated sonar reverberation", _draw_components, sonar_reverberation(size.n_train_rows)[1]),
    ]
    for number, (title, draw, Y) in enumerate(drawings, 1):
        draw(panels[str(number)], Y)
        panels[str(number)].set_title(f"Fig. {number}. {title}")
    output_directory.mkdir(parents=True, exist_ok=True)
    figure.savefig(path := output_directory / "rotation.png")
    return path


def _fit_rotated_pca(Y: np.ndarray, degrees: float) -> RotatedPCA:
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return RotatedPCA(rotation=[[cos, -sin], [sin, cos]]).fit(Y)


def _draw_targets(axes: Any, Y: np.ndarray) -> None:
    axes.plot(*_fit_rotated_pca(Y, 0).transform(Y).T, ".", label="principal components")
    axes.plot(*_fit_rotated_pca(Y, 45).transform(Y).T, "x", markersize=4, label="rotated by 45°")
    axes.set(xlabel="first target", ylabel="second target", xlim=(0, 1), ylim=(0, 1.1))
    axes.legend(loc="upper center", ncols=2, fontsize="small")


def _draw_tolerance(axes: Any, Y: np.ndarray) -> None:
    """The points come in pairs: the same errors, with and without the rotation."""
    rng, unrotated, points = np.random.default_rng(0), _fit_rotated_pca(Y, 0), []
    for degrees in range(0, 361, 5):
        rotated = _fit_rotated_pca(Y, degrees)
        for noise in rng.normal(0, NOISE_STD, (3, *Y.shape)):
            points.append([degrees, *(tolerance_to_error(layer, Y, noise=noise) for layer in (unrotated, rotated))])
    angles, unrotated_tolerance, rotated_tolerance = np.transpose(points)
    axes.plot(angles, unrotated_tolerance, ".", label="unrotated")
    axes.plot(angles, rotated_tolerance, "o", fillstyle="none", markersize=4, label="rotated")
    axes.set(
        xlabel="angle (degrees)", ylabel="T (Eq. 8)", xticks=range(0, 361, 90), ylim=(0, 1.1 * rotated_tolerance.max())
    )
    axes.legend(loc="lower center", ncols=2, fontsize="small")


def _draw_components(axes: Any, Y: np.ndarray) -> None:
    pca = RotatedPCA(2, rotation=None).fit(Y)
    axes.plot(*(pca.components_ @ (Y - pca.mean_).T), ".", markersize=2)
    axes.set(xlabel="first principal component (dB)", ylabel="second principal component (dB)")
