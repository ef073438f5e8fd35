"""Write the report of ``itnet surrogate fit`` as one self-contained HTML page."""

import base64
import io
import warnings
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from itnet import __version__
from itnet.cli.loading import get_column_labels
from itnet.io.messages import format_list
from itnet.io.paths import attribute_errors_to
from itnet.runtime import Validation
from itnet.runtime.atomic import replace_atomically

MAX_POINTS, MAX_INPUTS, MAX_TABLE_ROWS, MAX_LABEL_LENGTH = 3000, 20, 10, 30
N_PLOTTED_RUNS = 3
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "itnet", "font.size": 8.5, "text.parse_math": False}


def write_report(path: Path, surrogate: Any, source_name: str, run_numbers: np.ndarray) -> None:
    """`run_numbers` are the numbers to show for the row indices of the runs."""
    if surrogate.model_.validation is None:
        raise ValueError("--report needs held-out errors, and so at least 5 runs")
    model, validation = surrogate.model_, surrogate.validation_
    input_names = get_column_labels(model.columns)
    output_names = get_column_labels(model.data_transform.layer.columns, "output")
    indices = surrogate.compute_sobol_indices(n_samples=2048)
    ranked_inputs = np.argsort(-indices.aggregated_total_order)[:MAX_INPUTS]
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts draw the text
        figures = {name: Figure(size, layout="constrained") for name, size in _get_sizes(len(ranked_inputs)).items()}
        _plot_predictions(figures["predictions"].subplots(), validation)
        _plot_worst_runs(figures["runs"], validation, run_numbers)
        _plot_sensitivities(figures["sensitivities"].subplots(), indices, input_names, ranked_inputs)
        images = {name: _encode_figure(figure) for name, figure in figures.items()}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("itnet.cli", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    worst_outputs = np.argsort(-np.nan_to_num(validation.output_relative_error))[:MAX_TABLE_ROWS]
    page = environment.get_template("commands/surrogate_report.html").render(
        source_name=source_name,
        validation=validation,
        images=images,
        worst_runs=zip(run_numbers[validation.worst_runs], np.sort(validation.run_rmse)[::-1][:MAX_TABLE_ROWS]),
        worst_outputs=[
            (output_names[index], validation.output_rmse[index], validation.output_relative_error[index])
            for index in worst_outputs
        ],
        failed_runs=format_list(map(str, run_numbers[validation.failed_runs]), 30),
        suspect_runs=format_list(map(str, run_numbers[validation.suspect_runs]), 30),
        version=__version__,
    )
    with attribute_errors_to(path), replace_atomically(path) as temporary:
        temporary.write_text(page, encoding="utf-8", errors="replace")


def _get_sizes(n_inputs: int) -> dict[str, tuple[float, float]]:
    return {"predictions": (5, 4), "runs": (10, 2.6), "sensitivities": (10, 0.9 + 0.3 * n_inputs)}


def _encode_figure(figure: Figure) -> str:
    figure.savefig(stream := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(stream.getvalue()).decode()


def _plot_predictions(ax: Axes, validation: Validation) -> None:
    cells = np.random.default_rng(0).permutation(validation.observed.size)[:MAX_POINTS]
    observed, predicted = validation.observed.ravel()[cells], validation.predicted.ravel()[cells]
    ax.plot(observed, predicted, ".", markersize=3, alpha=0.5)
    ax.plot(*[[np.nanmin(observed), np.nanmax(observed)]] * 2, color="0.4", linewidth=0.8)
    ax.set(xlabel="simulated", ylabel="predicted, with the run held out")


def _plot_worst_runs(figure: Figure, validation: Validation, run_numbers: np.ndarray) -> None:
    rows = np.argsort(-validation.run_rmse, kind="stable")[:N_PLOTTED_RUNS]
    marker = "o" if len(validation.sampled_outputs) < 20 else ""
    for ax, row in zip(figure.subplots(1, len(rows), squeeze=False)[0], rows):
        ax.plot(validation.sampled_outputs + 1, validation.observed[row], marker=marker, label="simulated")
        ax.plot(validation.sampled_outputs + 1, validation.predicted[row], "--", marker=marker, label="predicted")
        ax.set(title=f"run {run_numbers[validation.runs[row]]}", xlabel="output number")
    figure.axes[0].legend()


def _plot_sensitivities(ax: Axes, indices: Any, names: list[str], ranked_inputs: np.ndarray) -> None:
    positions = np.arange(len(ranked_inputs))
    for shift, order in ((-0.2, "first_order"), (0.2, "total_order")):
        ax.barh(
            positions + shift,
            getattr(indices, f"aggregated_{order}")[ranked_inputs],
            0.4,
            label=order.replace("_", " "),
        )
        ax.hlines(positions + shift, *getattr(indices, f"aggregated_{order}_interval")[ranked_inputs].T, color="0.2")
    # Control characters are not valid in SVG.
    labels = ("".join(filter(str.isprintable, names[index]))[:MAX_LABEL_LENGTH] for index in ranked_inputs)
    ax.set_yticks(positions, list(labels))
    ax.set(xlabel="fraction of the outputs' variance", xlim=(0, 1))
    ax.invert_yaxis()
    ax.legend()
