"""Find diverged runs: those whose outputs are far less predictable from the other runs than any other run's are.

A run's score is the norm of its held-out residual under a Gaussian process, over the standard deviation that the
process expects there. Runs are flagged only above a wide gap in the sorted scores, so a heavy tail is not.
"""

from typing import NamedTuple

import numpy as np

from itcore.surrogate.covariance import compute_covariance
from itnet.runtime.surrogate.inputs import InputEncoding
from itnet.runtime.surrogate.transform import apply_power, invert_power
from itnet.training.preprocessing.scaling import compute_quantiles
from itnet.training.surrogate.gaussian_process import (
    Kernel,
    Sample,
    compute_held_out_residuals,
    compute_precision,
    list_shared_groups,
)
from itnet.training.surrogate.output_weights import MAX_SEPARATE_OUTPUTS, MIN_RELATIVE_STD, find_varying_outputs
from itnet.training.surrogate.probe import tune_probe

MIN_GROUPS = 15
MAX_DIVERGED_FRACTION = 0.1
MAX_RANKED_GROUPS = 20
CANDIDATE_GAP, DIVERGED_GAP = 1.7, 6.0  # ratios of consecutive scores
MIN_RELATIVE_RESIDUAL = 0.01  # of the outputs' deviation; a run that is predicted better has not diverged
MIN_INCOMPLETE_RESIDUAL = 1.0  # the same when the process rests on imputed outputs, whose errors it inherits
EXTREME_DEVIATION, MAX_DEVIATION = 1e3, 1e4  # in robust standard deviations; outputs are clipped at the second


class OutputScaling(NamedTuple):
    exponents: np.ndarray
    centre: np.ndarray
    inverse_scale: np.ndarray

    def find_invalid_values(self, Y: np.ndarray) -> np.ndarray:
        """Return which values lie outside the domain of their transform."""
        return ((Y < 0) & (self.exponents < 1)) | ((Y == 0) & (self.exponents == 0))

    def scale_outputs(self, Y: np.ndarray) -> np.ndarray:
        """Missing values stay NaN, and invalid ones become extreme."""
        scaled = (apply_power(Y, self.exponents) - self.centre) * self.inverse_scale
        return np.where(self.find_invalid_values(Y), MAX_DEVIATION, np.clip(scaled, -MAX_DEVIATION, MAX_DEVIATION))

    def reflect_outputs(self, Y: np.ndarray, scaled_prediction: np.ndarray) -> np.ndarray:
        """Move invalid values as far above their prediction as they are below."""
        is_invalid = self.find_invalid_values(Y)
        if not is_invalid.any():
            return Y
        deviations = scaled_prediction / np.where(self.inverse_scale > 0, self.inverse_scale, 1)
        return np.where(is_invalid, 2 * invert_power(self.centre + deviations, self.exponents) - Y, Y)


class DivergenceDetector(NamedTuple):
    """A process on runs that did not diverge. `max_score` is the largest of their held-out scores."""

    encoding: InputEncoding
    centre: np.ndarray
    inverse_scale: np.ndarray  # includes the inverse length scales
    scaling: OutputScaling
    points: np.ndarray
    precision: np.ndarray
    coefficients: np.ndarray
    noise_level: float
    max_score: float
    min_residual: float

    def scale_inputs(self, X: np.ndarray) -> np.ndarray:
        return (self.encoding.encode(X) - self.centre) * self.inverse_scale

    def score_runs(self, X: np.ndarray, Y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each run's score, whether its residual is large enough to matter, and whether it is extreme."""
        covariance = compute_covariance(self.scale_inputs(X), self.points, False)
        predicted = covariance @ self.coefficients
        scaled = self.scaling.scale_outputs(self.scaling.reflect_outputs(Y, predicted))
        norms = np.linalg.norm(np.nan_to_num(scaled - predicted), axis=1)
        variance = np.maximum(1 - (covariance @ self.precision * covariance).sum(axis=1), 0) + self.noise_level
        return norms / np.sqrt(variance), norms > self.min_residual, (np.abs(scaled) > EXTREME_DEVIATION).any(axis=1)


def count_above_gap(descending_scores: np.ndarray, gap: float) -> int:
    """Return the largest count such that each of those scores exceeds `gap` times the score that follows them."""
    is_gap = np.minimum.accumulate(descending_scores)[:-1] > gap * descending_scores[1:]
    return int(np.flatnonzero(is_gap).max(initial=-1)) + 1


def fit_detector(
    runs: Sample, encoding: InputEncoding, exponents: np.ndarray, imputed: np.ndarray
) -> DivergenceDetector | None:
    """`runs` are shuffled inputs and outputs, and `imputed` is their outputs without missing values."""
    Y = apply_power(runs.targets, exponents)
    low, median, high = compute_quantiles(np.where(np.isinf(Y), np.nan, Y), 0.1, 0.5, 0.9)
    std = np.where(find_varying_outputs(low, high, Y.dtype), (high - low) / 2.56, 0)
    if len(np.unique(runs.groups)) < MIN_GROUPS or not std.any():
        return None
    if len(std) > MAX_SEPARATE_OUTPUTS:
        std = np.maximum(std, MIN_RELATIVE_STD * std.max())
    scaling = OutputScaling(exponents, np.nan_to_num(median), 1 / np.where(std > 0, std, np.inf))
    features = encoding.encode(runs.points).astype(float)
    centre, feature_std = features.mean(axis=0), features.std(axis=0)
    inverse_scale = 1 / np.where(feature_std > 1e-13 * np.abs(centre), feature_std, np.inf)
    sample = runs._replace(points=(features - centre) * inverse_scale, targets=scaling.scale_outputs(imputed))

    # A diverged run distorts the kernel, so the kernel is tuned again without the candidates.
    kernel = tune_probe(sample)
    groups, scores = _rank_groups(sample, kernel)
    if count := count_above_gap(scores, CANDIDATE_GAP):
        kernel = tune_probe(sample.select_rows(~np.isin(sample.groups, groups[:count])))
        groups, scores = _rank_groups(sample, kernel)
    count = count_above_gap(scores, DIVERGED_GAP)
    sample = sample.select_rows(~np.isin(sample.groups, groups[:count]))
    precision, scale = compute_precision(sample, kernel), kernel.inverse_length_scale
    process = sample.points * scale, precision, precision @ sample.targets, kernel.noise_level
    fraction = MIN_INCOMPLETE_RESIDUAL if np.isnan(runs.targets).any() else MIN_RELATIVE_RESIDUAL
    min_residual = fraction * np.sqrt(sample.targets.var(axis=0).sum())
    return DivergenceDetector(encoding, centre, inverse_scale * scale, scaling, *process, scores[count], min_residual)


def _rank_groups(sample: Sample, kernel: Kernel) -> tuple[np.ndarray, np.ndarray]:
    """Repeatedly remove the group with the largest score. Return the groups, and their scores at removal."""
    precision, groups = compute_precision(sample, kernel), sample.groups
    targets = sample.targets
    if targets.shape[1] > len(targets):  # the same norms from fewer columns
        eigenvalues, eigenvectors = np.linalg.eigh(targets @ targets.T)
        targets = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))
    coefficients, shared_groups = precision @ targets, list_shared_groups(groups)
    is_removed, ranked = np.zeros(len(groups), bool), []
    for _ in range(1 + min(int(MAX_DIVERGED_FRACTION * len(np.unique(groups))), MAX_RANKED_GROUPS)):
        residuals, variance = compute_held_out_residuals(precision, coefficients, shared_groups)
        scores = np.where(is_removed, -1, np.sqrt(np.einsum("ij,ij->i", residuals, residuals) / np.abs(variance)))
        ranked.append((groups[scores.argmax()], scores.max()))
        rows = np.flatnonzero(groups == ranked[-1][0])
        gain = np.linalg.solve(precision[np.ix_(rows, rows)], precision[rows]).T
        coefficients -= gain @ coefficients[rows]
        precision -= gain @ precision[rows]
        precision[rows, rows], is_removed[rows] = 1, True
    return np.array([group for group, _ in ranked]), np.array([score for _, score in ranked])


def select_diverged_groups(scores: np.ndarray, groups: np.ndarray, max_score: float) -> np.ndarray:
    """Return the groups whose largest row scores lie above a gap, and above DIVERGED_GAP * `max_score`."""
    order = np.argsort(-scores, kind="stable")
    leading_rows = order[np.sort(np.unique(groups[order], return_index=True)[1])]
    leading_rows = leading_rows[: 1 + int(MAX_DIVERGED_FRACTION * len(leading_rows))]
    return groups[leading_rows[: count_above_gap(np.maximum(scores[leading_rows], max_score), DIVERGED_GAP)]]
