"""The input-training paper's Tables 1 and 2 and Figs. 2 and 3, on the simulated air heater."""

import importlib.util
from pathlib import Path

import numpy as np
lazy from matplotlib.figure import Figure

from itnet.datasets import air_heater
from itnet.estimators.itnet import ITNet
from itnet.estimators.masked_pca import MaskedPCA

MISSING_COLUMNS = slice(15, 20)  # sensors 16 to 20
PLOTTED_COLUMN, PLOTTED_ROWS = 19, 60
PAPER_RMSE = {  # (Table 1, Table 2)
    "3-PC model": (0.0281, 0.0533),
    "3-11-44 IT-net": (0.0057, 0.0134),
    "3-33-44 IT-net": (0.0060, 0.0089),
    "2-PC model": (0.0383, 0.0588),
    "2-11-44 IT-net": (0.0108, 0.0212),
    "2-33-44 IT-net": (0.0557, 0.0870),
}


def run_demo(output_directory: Path) -> None:
    train, test = air_heater(2000), air_heater(1000, random_state=1)
    incomplete = test.copy()
    incomplete[:, MISSING_COLUMNS] = np.nan
    reconstructed, imputed = {}, {}
    for name in PAPER_RMSE:
        components, hidden = name.split("-")[:2]
        model = ITNet(int(components), int(hidden)) if hidden.isdigit() else MaskedPCA(int(components))
        model.set_params(scaling="range").fit(train)
        reconstructed[name], imputed[name] = model.reconstruct(test), model.impute(incomplete, method="projection")

    print("Simulated air heater: 44 sensors, 3 operating variables, noise of 0.005 of each sensor's range.")
    print("RMSE on held-out rows, as a fraction of the range. The paper's figures are for its own plant data.")
    tables = [
        ("Table 1: all sensors", reconstructed, slice(None)),
        ("Table 2: sensors 16-20 missing", imputed, MISSING_COLUMNS),
    ]
    for table_index, (title, estimates, columns) in enumerate(tables):
        print(f"\n{title:32}{'here':>8}{'paper':>8}")
        for name, estimate in estimates.items():
            errors = ((estimate - test) / np.ptp(train, axis=0))[:, columns]
            print(f"  {name:30}{np.sqrt(np.mean(errors**2)):8.4f}{PAPER_RMSE[name][table_index]:8.4f}")

    if importlib.util.find_spec("matplotlib") is None:
        print("\nInstall matplotlib to get the figures.")
        return
    output_directory.mkdir(parents=True, exist_ok=True)
    _save_figure(output_directory / "input-training-fig2.png", "Fig. 2: sensor 20, reconstructed", test, reconstructed)
    _save_figure(
        output_directory / "input-training-fig3.png", "Fig. 3: sensor 20, with sensors 16-20 missing", test, imputed
    )
    print(f"\nFigures 2 and 3 are in {output_directory}")


def _save_figure(path: Path, title: str, actual: np.ndarray, estimates: dict[str, np.ndarray]) -> None:
    figure = Figure(figsize=(8, 8), layout="constrained")
    panels = figure.subplots(4, sharex=True, sharey=True)
    for axes, name in zip(panels, ("3-11-44 IT-net", "2-11-44 IT-net", "3-PC model", "2-PC model")):
        axes.plot(actual[:PLOTTED_ROWS, PLOTTED_COLUMN], color="0.3", label="measured")
        axes.plot(
            estimates[name][:PLOTTED_ROWS, PLOTTED_COLUMN], "o:", color="tab:red", markersize=3, label="estimated"
        )
        axes.set(title=name, ylabel="°C")
    panels[-1].set_xlabel("sample")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.suptitle(f"{title} (simulated)")
    figure.savefig(path, dpi=100)
