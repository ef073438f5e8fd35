"""Gaussian-process regression with Matern 5/2 and squared-exponential kernels, and a length scale for each input.

Kernels are chosen by marginal likelihood. Each target then chooses its noise level by leave-one-out error.
"""

from typing import Any, NamedTuple

import numpy as np

from itcore.surrogate.covariance import compute_covariance
from itcore.surrogate.likelihood import Likelihood

NOISE_LEVELS = np.logspace(-14, 2, 33)  # relative to the signal's variance
MIN_TUNED_NOISE = 1e-12  # below it the Cholesky factorization fails
MAX_COEFFICIENT_NORM = 3e6  # for targets of total variance 1; it bounds a prediction's round-off to about 1e-10
INITIAL_INVERSE_SCALES = (0.6, 2.5, 10.0)  # with only long length scales, a high-frequency output is fitted as noise


class Sample(NamedTuple):
    """Training rows of a process. A row's noise variance is inversely proportional to its weight."""

    points: np.ndarray  # (n_rows, n_features)
    targets: np.ndarray  # (n_rows, n_targets)
    weights: np.ndarray  # (n_rows,)
    groups: np.ndarray  # (n_rows,): rows with the same value are held out together

    def select_rows(self, rows: Any) -> Sample:
        return Sample(*(field[rows] for field in self))


class Kernel(NamedTuple):
    is_squared_exponential: bool
    log_parameters: np.ndarray  # the noise level, then each feature's inverse length scale
    loss: float = np.inf

    @property
    def noise_level(self) -> float:
        return float(np.exp(self.log_parameters[0]))

    @property
    def inverse_length_scale(self) -> np.ndarray:
        return np.exp(self.log_parameters[1:])

    def convert_to_smooth(self, log_shrinkage: float) -> Kernel:
        """Return a squared-exponential kernel to start from, which needs shorter length scales than a Matern one."""
        return Kernel(True, np.r_[max(self.log_parameters[0], -16), self.log_parameters[1:] + log_shrinkage])


class Posterior(NamedTuple):
    kernel: Kernel
    coefficients: np.ndarray  # (n_rows, n_targets)
    errors: np.ndarray  # (n_rows, n_targets): prediction minus target, with each row's group held out
    min_noise_levels: np.ndarray  # (n_targets,): the lowest that bounds the coefficients

    def truncate_targets(self, count: int) -> Posterior:
        return Posterior(self.kernel, *(values[..., :count] for values in self[1:]))


def compute_precision(sample: Sample, kernel: Kernel) -> np.ndarray:
    """Return the inverse of the covariance of the rows, noise included. The noise level must be at least 1e-9."""
    likelihood = Likelihood(sample.points, sample.points[:, :1], sample.weights, kernel.is_squared_exponential)
    return likelihood.compute_precision(kernel.log_parameters)


def evaluate_kernel(sample: Sample, kernel: Kernel) -> Kernel:
    """Return `kernel` with its loss on `sample`."""
    likelihood = Likelihood(sample.points, sample.targets, sample.weights, kernel.is_squared_exponential)
    return kernel._replace(loss=likelihood.compute_loss(kernel.log_parameters))


def initialize_kernel(sample: Sample, *candidates: Kernel) -> Kernel:
    """Return the best of `candidates` and of a few isotropic Matern kernels."""
    n_features = sample.points.shape[1]
    isotropic = (np.r_[-4.0, np.full(n_features, np.log(scale / n_features**0.5))] for scale in INITIAL_INVERSE_SCALES)
    kernels = [*candidates, *(Kernel(False, log_parameters) for log_parameters in isotropic)]
    return min((evaluate_kernel(sample, kernel) for kernel in kernels), key=lambda kernel: kernel.loss)


def compute_level_spacing(points: np.ndarray) -> np.ndarray:
    """Return the median step between the distinct values of each column, or 0 for a constant column."""
    steps = np.sort(np.diff(np.sort(points, axis=0), axis=0, prepend=points.min(axis=0)[None]), axis=0)
    return steps[len(steps) - 1 - (steps > 0).sum(axis=0) // 2, np.arange(steps.shape[1])]


def optimize_kernel(
    sample: Sample, initial: Kernel, max_evaluations: int = 40, min_noise_level: float = MIN_TUNED_NOISE
) -> Kernel:
    # A length scale below the spacing of a grid fits every run, and reverts to the mean between them.
    upper = np.append(3.0, -np.log(np.clip(compute_level_spacing(sample.points), np.exp(-4), 1)))
    lower = np.append(np.log(min_noise_level), np.full(len(upper) - 1, -9.0))
    likelihood = Likelihood(sample.points, sample.targets, sample.weights, initial.is_squared_exponential)
    log_parameters, loss = likelihood.minimize_loss(initial.log_parameters, lower, upper, max_evaluations)
    return Kernel(initial.is_squared_exponential, log_parameters, loss)


def list_shared_groups(groups: np.ndarray) -> list[np.ndarray]:
    """Return the row indices of each group that has several rows."""
    order = np.argsort(groups, kind="stable")
    _, starts, counts = np.unique(groups[order], return_index=True, return_counts=True)
    return [order[start : start + count] for start, count in zip(starts[counts > 1], counts[counts > 1])]


def compute_held_out_residuals(
    precision: np.ndarray, coefficients: np.ndarray, shared_groups: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's targets minus their prediction from the other groups, and the variance of that prediction."""
    variance = 1 / precision.diagonal()
    residuals = coefficients * variance[:, None]
    for rows in shared_groups:
        covariance = np.linalg.inv(precision[np.ix_(rows, rows)])
        residuals[rows], variance[rows] = covariance @ coefficients[rows], covariance.diagonal()
    return residuals, variance


def _list_candidate_levels(noise_level: float, is_bounded: np.ndarray) -> np.ndarray:
    """Return a mask, (n_levels, n_targets), of the NOISE_LEVELS that each target chooses from.

    They are those within a few decades of `noise_level`, the highest, and the lowest that bounds the coefficients.
    """
    decades = np.log10(NOISE_LEVELS / noise_level)[:, None]
    is_candidate = is_bounded & (decades >= -2.5)
    is_candidate &= (decades <= 3.5) | (is_candidate.cumsum(axis=0) == 1)
    is_candidate[-1] = True
    return is_candidate


def compute_posterior(sample: Sample, kernel: Kernel) -> Posterior:
    """Solve for every target, at the noise level that gives it the least leave-one-out error."""
    root_weights = np.sqrt(sample.weights)[:, None]
    scaled = sample.points * kernel.inverse_length_scale
    covariance = compute_covariance(scaled, scaled, kernel.is_squared_exponential) * (root_weights * root_weights.T)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)  # unlike SciPy's, it releases the GIL
    inverse_eigenvalues = 1 / (np.maximum(eigenvalues, 0)[:, None] + NOISE_LEVELS)
    rotated, diagonals = eigenvectors.T @ (sample.targets * root_weights), eigenvectors**2 @ inverse_eigenvalues
    is_bounded = inverse_eigenvalues.T**2 @ rotated**2 < MAX_COEFFICIENT_NORM**2
    is_candidate = _list_candidate_levels(max(kernel.noise_level, eigenvalues[0]), is_bounded)
    coefficients = np.zeros(rotated.shape)
    best_losses, level_indices = np.full(rotated.shape[1], np.inf), np.zeros(rotated.shape[1], int)
    for index in np.flatnonzero(is_candidate.any(axis=1))[::-1]:
        candidates = eigenvectors @ (rotated * inverse_eigenvalues[:, index, None])
        losses = diagonals[:, index] ** -2 @ candidates**2
        is_better = (losses < best_losses) & is_candidate[index]
        best_losses[is_better], level_indices[is_better] = losses[is_better], index
        np.copyto(coefficients, candidates, where=is_better)
    errors = -coefficients / diagonals[:, level_indices]
    for rows in list_shared_groups(sample.groups):
        for index in np.unique(level_indices):
            cells = np.ix_(rows, level_indices == index)
            precision_block = (eigenvectors[rows] * inverse_eigenvalues[:, index]) @ eigenvectors[rows].T
            errors[cells] = -np.linalg.solve(precision_block, coefficients[cells])
    return Posterior(
        kernel, coefficients * root_weights, errors / root_weights, NOISE_LEVELS[is_bounded.argmax(axis=0)]
    )
