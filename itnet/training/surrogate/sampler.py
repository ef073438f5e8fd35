"""Sample a posterior whose prior is standard normal, evaluating the likelihood in batches.

Sequential Monte Carlo tempers a population from the prior to the posterior, which finds separate modes. Markov chains
then start from that population, and alternate two proposals that are built from it: a mixture of Student-t
distributions, which can follow a curved ridge, and differential evolution. The chains give the diagnostics.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.cluster.vq import kmeans, vq
from scipy.optimize import brentq
from scipy.special import softmax

type LogLikelihood = Callable[[np.ndarray], np.ndarray]  # (n_points, n_dimensions) -> (n_points,)

MAX_STAGES, MOVES_PER_STAGE = 100, 4
MIN_EFFECTIVE_FRACTION = 0.4  # of the population, after a rise in the inverse temperature
N_CHAINS, MIN_STEPS, MAX_STEP_FACTOR = 64, 64, 32
MAX_R_HAT = 1.05
PROPOSAL_DEGREES, MAX_CLUSTERS, MAX_ARCHIVE_SIZE = 8, 12, 4096


class Population(NamedTuple):
    points: np.ndarray  # (..., n_dimensions)
    log_likelihoods: np.ndarray

    def select_points(self, indices: np.ndarray) -> Population:
        return Population(self.points[indices], self.log_likelihoods[indices])


class Chains(NamedTuple):
    states: Population  # with leading axes (n_steps, n_chains)
    r_hat: np.ndarray  # (n_dimensions,)
    effective_sample_size: np.ndarray
    acceptance_rate: float


class _StudentMixture:
    """One component for all of `points`, and one for each of their k-means clusters."""

    def __init__(self, points: np.ndarray, rng: np.random.Generator) -> None:
        n_points, n_dimensions = points.shape
        clusters, weights = [points], [0.25 * n_points]
        if (n_clusters := min(MAX_CLUSTERS, n_points // (2 * n_dimensions * (n_dimensions + 2)))) > 1:
            scaled = points / (points.std(axis=0) + 1e-300)
            labels = vq(scaled, kmeans(scaled, n_clusters, iter=1, thresh=1e-2, rng=rng)[0])[0]
            clusters += [points[labels == label] for label in np.flatnonzero(np.bincount(labels) > 3 * n_dimensions)]
            weights += map(len, clusters[1:])
        self.weights, self.means = np.array(weights) / sum(weights), np.array([part.mean(axis=0) for part in clusters])
        eigenvalues, eigenvectors = np.linalg.eigh([np.cov(part.T) for part in clusters])
        std = np.sqrt(np.maximum(eigenvalues, 1e-15 * eigenvalues.max() + 1e-24))[:, None]
        self.factors, self.whitenings = (eigenvectors * std).mT, eigenvectors / std
        self.log_amplitudes = np.log(self.weights)[:, None] - np.log(std).sum(axis=2)

    def draw_points(self, n_points: int, rng: np.random.Generator) -> np.ndarray:
        indices = np.searchsorted(self.weights.cumsum()[:-1], rng.random(n_points))
        noise = (rng.standard_normal((n_points, 1, self.means.shape[1])) @ self.factors[indices])[:, 0]
        return self.means[indices] + noise / np.sqrt(rng.chisquare(PROPOSAL_DEGREES, (n_points, 1)) / PROPOSAL_DEGREES)

    def compute_log_density(self, points: np.ndarray) -> np.ndarray:
        distances = (((points - self.means[:, None]) @ self.whitenings) ** 2).sum(axis=2)
        exponent = (PROPOSAL_DEGREES + points.shape[1]) / 2
        return np.logaddexp.reduce(self.log_amplitudes - exponent * np.log1p(distances / PROPOSAL_DEGREES))


class _MetropolisKernel:
    """Its proposals come from a fixed `archive` of points, so each move leaves the tempered posterior invariant."""

    def __init__(self, log_likelihood: LogLikelihood, archive: np.ndarray, rng: np.random.Generator) -> None:
        self.log_likelihood, self.archive, self.rng = log_likelihood, rng.permutation(archive)[:MAX_ARCHIVE_SIZE], rng
        self.mixture = _StudentMixture(self.archive, rng)

    def move_points(self, current: Population, inverse_temperature: float, step: int) -> tuple[Population, float]:
        """Return the population after one move of each point, and the fraction of moves that were accepted."""
        rng, (n_points, n_dimensions) = self.rng, current.points.shape
        if step % 2:
            noise = rng.standard_normal(current.points.shape) @ self.mixture.factors[0]
            first, second = self.archive[rng.integers(len(self.archive), size=(2, n_points))]
            # A factor of 1 jumps between modes, and small ones follow a curved ridge.
            factors = 2.38 / np.sqrt(2 * n_dimensions) * 10 ** rng.uniform(-1.2, 0.1, n_points)
            factors[rng.random(n_points) < 0.15] = 1
            points, log_ratio = current.points + factors[:, None] * (first - second) + 1e-4 * noise, np.zeros(n_points)
        else:
            points = self.mixture.draw_points(n_points, rng)
            log_ratio = self.mixture.compute_log_density(current.points) - self.mixture.compute_log_density(points)
        log_likelihoods = self.log_likelihood(points)
        log_ratio += inverse_temperature * (log_likelihoods - current.log_likelihoods)
        log_ratio += ((current.points**2).sum(axis=1) - (points**2).sum(axis=1)) / 2
        is_accepted = -rng.exponential(size=n_points) < log_ratio
        points = np.where(is_accepted[:, None], points, current.points)
        return Population(points, np.where(is_accepted, log_likelihoods, current.log_likelihoods)), is_accepted.mean()


def temper_population(log_likelihood: LogLikelihood, points: np.ndarray, rng: np.random.Generator) -> Population:
    """Move `points`, a sample of the prior, to the posterior."""
    population, inverse_temperature, n_points = Population(points, log_likelihood(points)), 0.0, len(points)
    for stage in range(MAX_STAGES):
        remaining = 1 - inverse_temperature
        increment = remaining if stage == MAX_STAGES - 1 else _choose_increment(population.log_likelihoods, remaining)
        cumulative_weights = np.cumsum(softmax(increment * population.log_likelihoods))
        indices = np.searchsorted(cumulative_weights[:-1], (np.arange(n_points) + rng.random()) / n_points)
        population, inverse_temperature = population.select_points(indices), inverse_temperature + increment
        kernel, moves_per_point = _MetropolisKernel(log_likelihood, population.points, rng), 0.0
        for step in range(4 * MOVES_PER_STAGE):
            population, acceptance_rate = kernel.move_points(population, inverse_temperature, step)
            moves_per_point += acceptance_rate
            if step >= MOVES_PER_STAGE - 1 and moves_per_point > 1.5:
                break
        if increment == remaining:
            break
    return population


def _choose_increment(log_likelihoods: np.ndarray, remaining: float) -> float:
    def compute_excess(log_increment: float) -> float:
        weights = np.exp(np.exp(log_increment) * (log_likelihoods - log_likelihoods.max()))
        return weights.sum() ** 2 / (weights @ weights) - MIN_EFFECTIVE_FRACTION * len(weights)

    if compute_excess(np.log(remaining)) >= 0:
        return remaining
    return float(np.exp(brentq(compute_excess, -720, np.log(remaining), xtol=0.01)))


def run_chains(
    log_likelihood: LogLikelihood, population: Population, n_samples: int, rng: np.random.Generator
) -> Chains:
    """Double the chains' length until they agree and hold n_samples / 2 effective samples, or reach a limit."""
    kernel = _MetropolisKernel(log_likelihood, population.points, rng)
    current = population.select_points(rng.choice(len(population.points), N_CHAINS, replace=False))
    states: list[Population] = []
    n_steps, total_acceptance = max(MIN_STEPS, 2 * -(-n_samples // N_CHAINS)), 0.0
    n_discarded = 0  # the first steps, if they did not suffice: their proposals came from a small population
    max_steps = MAX_STEP_FACTOR * n_steps
    while True:
        for step in range(len(states), n_steps):
            current, acceptance_rate = kernel.move_points(current, 1.0, step)
            states.append(current)
            total_acceptance += acceptance_rate
        history = Population(*map(np.array, zip(*states[n_discarded:])))
        r_hat, effective_size = compute_diagnostics(history.points)
        if (r_hat.max() < MAX_R_HAT and effective_size.min() >= n_samples / 2) or n_steps >= max_steps:
            return Chains(history, r_hat, effective_size, total_acceptance / n_steps)
        n_steps, n_discarded = 2 * n_steps, n_steps // 2
        kernel = _MetropolisKernel(log_likelihood, history.points.reshape(-1, history.points.shape[2]), rng)


def compute_diagnostics(chains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return split R-hat and the effective sample size of each dimension of (n_steps, n_chains, n_dimensions)."""
    length = len(chains) // 2
    halves = np.concatenate([chains[:length], chains[length : 2 * length]], axis=1)
    spectrum = np.fft.rfft(halves - halves.mean(axis=0), 2 * length, axis=0)
    autocovariance = np.fft.irfft((np.abs(spectrum) ** 2).mean(axis=1), axis=0)[:length] / length
    within = autocovariance[0] * length / (length - 1) + 1e-300
    pooled = autocovariance[0] + halves.mean(axis=0).var(axis=0, ddof=1) + 1e-300
    correlations = 1 - (within - autocovariance) / pooled
    # Geyer's initial monotone sequence of sums of adjacent correlations.
    pairs = np.minimum.accumulate(np.maximum(correlations[: length - 1 : 2] + correlations[1::2], 0))
    return np.sqrt(pooled / within), length * halves.shape[1] / np.maximum(2 * pairs.sum(axis=0) - 1, 1)
