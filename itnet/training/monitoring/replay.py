"""Stands in for a fitted monitor's training data in `partial_fit`, since the model does not keep those rows."""

import dataclasses

import numpy as np
from scipy.special import expit

from itnet.runtime.monitoring.model import CONSTANT, COUNTER, EMPTY, Calibration, DetectorModel, SensorProfiles
from itnet.training.monitoring.sample import Sample

N_ROWS = 2000
SEGMENT_LENGTH = 10
PRIOR_ROWS = 500  # new rows that weigh as much as the earlier calibration


def simulate_rows(model: DetectorModel, rng: np.random.Generator) -> tuple[Sample, Sample]:
    """Return isolated rows from the row model, in the sensors' units, and scaled segments from the autoregression."""
    row_model, autoregression = model.row_model, model.autoregression
    latent = rng.standard_normal((N_ROWS, row_model.codebook.shape[1]))
    if latent.size:
        latent = np.clip(latent, row_model.codebook.min(axis=0), row_model.codebook.max(axis=0))
    inputs = np.column_stack([latent, np.ones(N_ROWS)])
    rows = np.hstack([expit(inputs @ row_model.input_weights), inputs]) @ row_model.output_weights
    rows += _draw_noise(row_model.precision, N_ROWS, rng)

    steps = [rows[: N_ROWS // SEGMENT_LENGTH]] * 2
    for _ in range(SEGMENT_LENGTH if len(autoregression.lags) else 0):
        forecast = sum(steps[-lag] @ matrix.T for lag, matrix in zip(autoregression.lags, autoregression.coefficients))
        steps.append(autoregression.intercept + forecast + _draw_noise(autoregression.precision, len(steps[0]), rng))
    segments = np.stack(steps[1:], axis=1).reshape(-1, model.n_sensors)
    is_contiguous = np.arange(len(segments)) % (len(steps) - 1) > 0

    values = model.profiles.scaling.inverse_transform(rows)
    values[:, model.profiles.has_role(COUNTER, EMPTY)] = np.nan
    isolated = Sample(values, np.zeros(N_ROWS, bool), np.ones(N_ROWS, bool))
    return isolated, Sample(segments, is_contiguous, np.zeros(len(segments), bool))


def _draw_noise(precision: np.ndarray, n_rows: int, rng: np.random.Generator) -> np.ndarray:
    return np.linalg.solve(np.linalg.cholesky(precision).T, rng.standard_normal((len(precision), n_rows))).T


def merge_profiles(old: SensorProfiles, new: SensorProfiles) -> SensorProfiles:
    """Keep the units, in which streams hold their state, and allow whatever either profile allows."""
    is_unknown = old.has_role(CONSTANT, EMPTY) & ~new.has_role(EMPTY)
    scaling = old.scaling
    if is_unknown.any():  # these had no scale
        centre, scale = (
            np.where(is_unknown, *pair) for pair in zip(*(p.scaling.get_fields().values() for p in (new, old)))
        )
        scaling = dataclasses.replace(scaling, centre=centre, scale=scale)

    def widen_range(name: str) -> np.ndarray:
        lows, highs = np.stack([getattr(old, name), getattr(new, name)], axis=1)
        return np.array([np.fmin(*lows), np.fmax(*highs)])

    max_run_length = np.maximum(old.max_run_length, np.nan_to_num(new.max_run_length, posinf=0))
    return dataclasses.replace(
        old,
        scaling=scaling,
        roles=tuple(np.where(is_unknown, new.roles, old.roles).tolist()),
        usual_deviation=np.where(is_unknown, new.usual_deviation, old.usual_deviation),
        usual_range=widen_range("usual_range"),
        bounds=np.where(old.periods > 0, old.bounds, widen_range("bounds")),
        rest_values=np.where(np.isnan(old.rest_values), new.rest_values, old.rest_values),
        error_constant=np.where(np.isnan(old.error_constant), new.error_constant, old.error_constant),
        step_range=np.where(is_unknown, new.step_range, old.step_range),
        resolution=np.maximum(old.resolution, new.resolution),
        max_run_length=np.where(is_unknown, new.max_run_length, max_run_length),
        max_repeated_rows=max(old.max_repeated_rows, new.max_repeated_rows),
    )


def merge_calibrations(old: Calibration, new: Calibration, n_new_rows: int) -> Calibration:
    weight = n_new_rows / (n_new_rows + PRIOR_ROWS)
    merged = {}
    for name, value in new.get_fields().items():
        if (earlier := getattr(old, name)) is None or value is None or value.dtype.kind != "f":
            continue
        is_maximum = name in ("precedents", "extremes")  # what a sensor did before is still normal for it
        merged[name] = np.maximum(earlier, value) if is_maximum else weight * value + (1 - weight) * earlier
    return dataclasses.replace(new, **merged)
