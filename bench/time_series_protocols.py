"""The data and masks of the time-series benchmarks: gaps in a plant record, and TSI-Bench (Du et al. 2024)."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter1d
from scipy.special import ndtr

from itnet.datasets.heater import _compute_temperatures

RECORDS = ("ETTh1", "gas_turbine", "air_quality", "met_mast", "condat", "batadal")
# The shortest and longest run, and whether a run hides whole rows.
GAP_PATTERNS = {
    "point": (1, 1, False),
    "outage": (12, 48, False),
    "long_outage": (200, 400, False),
    "blackout": (2, 12, True),
}
WINDOW_PATTERNS = ("point10", "point50", "point90", "subsequence50", "block50")


class WindowTask(NamedTuple):
    record: str
    n_steps: int
    subsequence_steps: int
    block_size: int
    block_factor: float
    published_errors: tuple[float, ...]  # of HELIX (Zhang et al. 2026), for WINDOW_PATTERNS


WINDOW_TASKS = {
    "ETTh1": WindowTask("ETTh1", 48, 36, 6, 0.36, (0.128, 0.189, 0.429, 0.489, 0.372)),
    "ItalyAir": WindowTask("air_quality", 12, 8, 4, 0.07, (0.122, 0.203, 0.463, 0.297, 0.332)),
}


def load_record(directory: Path, name: str) -> pd.DataFrame:
    if name == "ETTh1":
        return pd.read_csv(directory / "sensors/ETTh1.csv", index_col="date", parse_dates=True)
    with np.load(directory / f"sensors/{name}.npz") as file:
        return pd.DataFrame(file["X"].astype(float), file.get("time"), file["columns"])


def draw_gaps(frame: pd.DataFrame, pattern: str, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the columns of `frame` that vary and are mostly observed, and a mask of about 10% of their readings."""
    frame = frame.loc[:, (frame.count() > len(frame) / 2) & (frame.std() > 0)]
    shortest, longest, hides_whole_rows = GAP_PATTERNS[pattern]
    rng, n_columns = np.random.default_rng(seed), 1 if hides_whole_rows else frame.shape[1]
    n_runs = max(1, round(0.2 * len(frame) * n_columns / (shortest + longest)))
    starts, columns = (rng.integers(size, size=n_runs) for size in (len(frame), n_columns))
    depths = np.zeros((len(frame) + longest, n_columns), int)
    np.add.at(depths, (starts, columns), 1)
    np.add.at(depths, (starts + rng.integers(shortest, longest + 1, n_runs), columns), -1)
    return frame, (depths.cumsum(axis=0)[: len(frame)] > 0) & frame.notna().to_numpy()


def compute_gap_error(filled: object, frame: pd.DataFrame, is_hidden: np.ndarray) -> float:
    """Return the mean absolute error in standard deviations. A cell that is left empty counts as the mean."""
    estimates = np.asarray(filled, float)
    estimates = np.where(np.isnan(estimates), frame.mean().to_numpy(), estimates)
    return float((np.abs(estimates - frame.to_numpy()) / frame.std().to_numpy())[is_hidden].mean())


def load_windows(directory: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the training and test windows, standardized by the training part."""
    task = WINDOW_TASKS[name]
    frame = load_record(directory, task.record)
    if name == "ETTh1":  # 14 months for training and 5 for validation
        months = frame.index.year * 12 + frame.index.month
        train_stop, test_start = np.searchsorted(months - months[0], [14, 19])
    else:  # the benchmark scores the export's missing-value code as a reading
        frame, fifth = frame.fillna(-200.0), round(len(frame) / 5)
        train_stop, test_start = len(frame) - 2 * fifth, len(frame) - fifth
    values = frame.to_numpy()
    values = (values - values[:train_stop].mean(axis=0)) / values[:train_stop].std(axis=0)
    train, test = (
        part[: len(part) - len(part) % task.n_steps].reshape(-1, task.n_steps, part.shape[1])
        for part in (values[:train_stop], values[test_start:])
    )
    return train, test


def draw_window_mask(name: str, pattern: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    task, rng, (n_windows, n_steps, n_columns) = WINDOW_TASKS[name], np.random.default_rng(seed), shape
    if pattern.startswith("point"):
        return rng.random(shape) < int(pattern[-2:]) / 100
    if pattern == "block50":
        height, width = task.block_size, task.block_size
        rate = task.block_factor * n_steps * n_columns / task.block_size**2
    else:
        height, width, rate = task.subsequence_steps, 1, 0.5 * n_steps / task.subsequence_steps
    n_offsets = n_columns - width + 1
    slots = rng.choice(n_windows * n_offsets, math.ceil(n_windows * n_offsets * rate), replace=rate > 1)
    mask = np.zeros(shape, bool)
    for slot, step in zip(slots, rng.integers(n_steps - height + 1, size=len(slots))):
        mask[slot // n_offsets, step : step + height, slot % n_offsets :][:, :width] = True
    return mask


def simulate_heater(n_rows: int, seed: int = 0, noise: float = 0.005) -> tuple[np.ndarray, np.ndarray]:
    """Return the air heater's readings and true temperatures, with operating variables that move over 40 rows."""
    rng = np.random.default_rng(seed)
    settings = gaussian_filter1d(rng.standard_normal((n_rows, 3)), 40, axis=0, mode="wrap")
    truth = _compute_temperatures(ndtr(settings / settings.std(axis=0)))
    return truth + noise * np.ptp(truth, axis=0) * rng.standard_normal(truth.shape), truth


def simulate_plant(n_rows: int, n_sensors: int, seed: int = 0) -> np.ndarray:
    """Return float32 readings of units of 20 sensors, each driven by three slow variables."""
    rng, units = np.random.default_rng(seed), []
    for first in range(0, n_sensors, 20):
        drivers = 8 * gaussian_filter1d(rng.standard_normal((n_rows, 3), np.float32), 20, axis=0)
        signals = np.tanh(drivers @ rng.standard_normal((3, min(20, n_sensors - first)), np.float32) / 2)
        units.append(signals + 0.05 * rng.standard_normal(signals.shape, np.float32))
    return np.hstack(units)
