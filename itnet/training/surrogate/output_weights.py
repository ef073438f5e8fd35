"""Output weights. The default scales up low-variance outputs, unless they are round-off or noise."""

from typing import Any

import numpy as np
from scipy.spatial import KDTree
from scipy.stats import rankdata

from itnet.training.surrogate.gaussian_process import Sample
from itnet.training.surrogate.probe import fit_probe, standardize_columns

MIN_RELATIVE_STD = 0.1  # relative to the largest, for output_weights="auto"
MAX_SEPARATE_OUTPUTS = 16  # more outputs are treated as one field, with one scale and one transform
ROUND_OFF_UNITS = 16  # in the last place
MAX_PROBE_RUNS, MAX_RUNS = 200, 2000  # for the noise tests
MAX_PAIRED_INPUTS, MAX_FREQUENCY = 40, 6
MAX_PREDICTABLE_ERROR = 0.7  # held-out error over standard deviation


def find_varying_outputs(low: np.ndarray, high: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return whether each range exceeds the round-off of its own output and, in float64, of the largest output."""
    magnitude = np.nan_to_num(np.maximum(np.abs(low), np.abs(high)).astype(float))
    round_off = ROUND_OFF_UNITS * np.finfo(dtype).eps * magnitude
    if len(magnitude) > MAX_SEPARATE_OUTPUTS:
        round_off = np.maximum(round_off, ROUND_OFF_UNITS * np.finfo(float).eps * magnitude.max())
    return high - low > round_off


def compute_sqrt_weights(runs: Sample, is_varying: np.ndarray, weights: Any) -> np.ndarray:
    """The square root of each output's weight, from an array of weights or a rule. `runs` must be shuffled."""
    if isinstance(weights, np.ndarray):
        return np.where(is_varying, np.sqrt(weights), 1)
    if weights is None or not is_varying.any():
        return np.ones(len(is_varying))
    Y = runs.targets
    std = np.where(is_varying, (np.nanstd if np.isnan(Y).any() else np.std)(Y, axis=0, dtype=float), np.nan)
    factors = np.fmax(1, (MIN_RELATIVE_STD if weights == "auto" else 1.0) * np.nanmax(std) / np.maximum(std, 1e-150))
    if weights == "auto" and len(columns := np.flatnonzero(factors > 1)):
        small = runs.select_rows(slice(MAX_RUNS))._replace(targets=Y[:MAX_RUNS, columns])
        is_noise = _find_uncorrelated_outputs(small.points, small.targets, len(std) <= MAX_SEPARATE_OUTPUTS)
        if is_noise.any():
            is_noise[is_noise] = _find_unpredictable_outputs(small._replace(targets=small.targets[:, is_noise]))
        factors[columns[is_noise]] = 1
    return factors


def _find_unpredictable_outputs(runs: Sample) -> np.ndarray:
    runs = runs.select_rows(slice(MAX_PROBE_RUNS))
    targets = _normalize_columns(runs.targets)
    if len(np.unique(runs.groups)) < 5:
        return np.zeros(targets.shape[1], bool)
    residuals = fit_probe(runs._replace(points=standardize_columns(runs.points), targets=targets)).residuals
    return np.linalg.norm(residuals, axis=0) > MAX_PREDICTABLE_ERROR


def _find_uncorrelated_outputs(X: np.ndarray, Y: np.ndarray, can_be_rare: bool) -> np.ndarray:
    """Flag outputs uncorrelated with cosines of the inputs, their pairwise products, and the nearest run's output."""
    ranks = (rankdata(X, axis=0) - 0.5) / len(X)
    cosines = np.cos(np.pi * np.arange(1, MAX_FREQUENCY + 1)[:, None, None] * ranks)
    first, second = np.triu_indices(min(X.shape[1], MAX_PAIRED_INPUTS), 1)
    features = _normalize_columns(np.hstack([*cosines, cosines[0][:, first] * cosines[0][:, second]]))
    outputs, neighbours = _normalize_columns(Y), KDTree(ranks).query(ranks, 2)[1]
    nearest = np.where(neighbours[:, 0] == np.arange(len(X)), neighbours[:, 1], neighbours[:, 0])
    max_correlation = np.maximum(np.abs(features.T @ outputs).max(axis=0), (outputs * outputs[nearest]).sum(axis=0))
    threshold = np.sqrt(2 * np.log(1000 * features.shape[1]) / len(X))  # exceeded by about 0.1% of noise outputs
    is_rare_event = (outputs**4).sum(axis=0) * len(X) > 10  # high kurtosis makes the test unreliable
    return (max_correlation < threshold) & ~(is_rare_event & can_be_rare)


def _normalize_columns(values: np.ndarray) -> np.ndarray:
    """Centre each column and scale it to unit norm, with 0 for missing values."""
    is_observed = ~np.isnan(values)
    centred = np.where(
        is_observed, values - np.nansum(values, axis=0, dtype=float) / np.maximum(is_observed.sum(axis=0), 1), 0
    )
    return centred / (np.linalg.norm(centred, axis=0) + 1e-300)
