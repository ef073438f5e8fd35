"""Held-out time blocks with masked values: the task on which every imputer is scored."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

REAL_DATASETS = ("gas_turbine", "air_quality", "water_treatment", "petrobras", "met_mast", "tennessee_eastman")
SCENARIOS = ("random cells", "sensor block", "gaps in training")
MASKED_FRACTION = 0.15
TRAINING_MISSING_FRACTION = 0.2
N_BLOCKS = 20


@dataclass(frozen=True)
class Task:
    train: np.ndarray
    masked: np.ndarray  # held-out rows, with the masked values as NaN
    truth: np.ndarray
    std: np.ndarray
    angles: list[int]

    @property
    def is_masked(self):
        return np.isnan(self.masked) & ~np.isnan(self.truth)

    def compute_errors(self, filled):
        """Errors in the user's units. Angle errors are wrapped to [-180, 180), for every imputer."""
        errors = filled - self.truth
        errors[:, self.angles] = (errors[:, self.angles] + 180) % 360 - 180
        return errors

    def compute_rmse(self, filled):
        return float(np.sqrt(np.mean((self.compute_errors(filled) / self.std)[self.is_masked] ** 2)))

    def compute_coverage(self, filled, std):
        return float(np.mean((np.abs(self.compute_errors(filled)) <= 1.96 * std)[self.is_masked]))


def load_dataset(data: Path, name):
    """Rows in time order and column names. Cells that the publisher labelled bad become NaN."""
    with np.load(data / "sensors" / f"{name}.npz") as file:
        rows = np.vstack([file["d00"], file["d00_te"]]) if name == "tennessee_eastman" else file["X"]
        rows = rows.astype(np.float64)
        if name == "met_mast":
            rows[file["labels"] > 0] = np.nan
        if name == "water_treatment":
            rows = rows[np.argsort(file["time"])]
        return rows, [str(column) for column in file["columns"]]


def subsample_rows(rows, max_rows):
    return rows[np.linspace(0, len(rows) - 1, min(max_rows, len(rows))).astype(int)]


def make_task(rows, columns, scenario, n_train=2000, n_test=1000, first_held_out=1):
    """Hold out every fourth of 20 time blocks, and mask values in them. Constant columns are left out."""
    rng = np.random.default_rng(0)
    rows = rows[~np.isnan(rows).all(axis=1)]
    held_out = (np.arange(len(rows)) * N_BLOCKS // len(rows)) % 4 == first_held_out
    train, truth = subsample_rows(rows[~held_out], n_train), subsample_rows(rows[held_out], n_test)
    is_non_constant = np.nanmax(train, axis=0) > np.nanmin(train, axis=0)
    train, truth = train[:, is_non_constant], truth[:, is_non_constant]
    angles = [
        j for j, name in enumerate(np.array(columns)[is_non_constant]) if name.startswith("Dir") and name.endswith("mS")
    ]
    std = np.nanstd(train, axis=0)

    n_sensors = truth.shape[1]
    if scenario == "sensor block":
        first = rng.integers(n_sensors, size=(len(truth), 1))
        is_masked = (np.arange(n_sensors) - first) % n_sensors < round(MASKED_FRACTION * n_sensors)
    else:
        is_masked = rng.random(truth.shape) < MASKED_FRACTION
    if scenario == "gaps in training":
        train[rng.random(train.shape) < TRAINING_MISSING_FRACTION] = np.nan
    return Task(train, np.where(is_masked, np.nan, truth), truth, std, angles)
