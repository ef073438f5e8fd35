"""Fit Gaussian processes to bands of an emulator's targets.

The leading targets each get a kernel of their own, and the later ones share one in ever wider bands.
"""

from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from itnet.runtime.threads import map_in_threads
from itnet.training.surrogate.gaussian_process import (
    Kernel,
    Posterior,
    Sample,
    compute_posterior,
    evaluate_kernel,
    initialize_kernel,
    optimize_kernel,
)

MAX_POINTS, MAX_TUNING_POINTS, MAX_SEARCH_POINTS = 2000, 400, 128
FIELD_BAND_STARTS, SEPARATE_BAND_STARTS = (0, 1, 3, 8), (0, 1, 2, 3, 5, 8)
MAX_REFINEMENT_EVALUATIONS = 10
MAX_NOISE_EXCESS = 5.0
SMOOTH_OPTIMISM = 2.0  # a squared-exponential kernel is more sensitive to its length scales
MAX_OPTIMISM = 0.5  # with more parameters than that, their prior limits the overfitting


class Band(NamedTuple):
    """The processes that were tuned for `targets`. Each posterior covers every target, so that bands can merge."""

    targets: slice
    posteriors: list[Posterior]


def fit_bands(sample: Sample, initial: Kernel | None, is_field: bool, n_threads: int) -> list[Band]:
    """The rows of `sample` must be shuffled. `initial` is a kernel to start from.

    Both kernel families are tuned on a few rows, then refined on more: both for a single band, else the better one.
    """
    n_rows, n_targets = sample.targets.shape
    starts = FIELD_BAND_STARTS if is_field else SEPARATE_BAND_STARTS
    slices = [slice(*pair) for pair in pairwise([*(start for start in starts if start < n_targets), n_targets])]
    n_evaluations = MAX_REFINEMENT_EVALUATIONS * (3 if len(slices) == 1 else 1)

    def search_band(targets: slice) -> list[tuple[slice, Kernel]]:
        kernels = _search_kernels(_select_band(sample, targets, MAX_SEARCH_POINTS), initial)
        if n_rows > MAX_SEARCH_POINTS and len(slices) > 1:
            tuning = _select_band(sample, targets, MAX_TUNING_POINTS)
            kernels = [min((evaluate_kernel(tuning, kernel) for kernel in kernels), key=lambda kernel: kernel.loss)]
        return [(targets, kernel) for kernel in kernels]

    def fit_process(task: tuple[slice, Kernel]) -> Posterior:
        targets, kernel = task
        if n_rows > MAX_SEARCH_POINTS:
            kernel = optimize_kernel(_select_band(sample, targets, MAX_TUNING_POINTS), kernel, n_evaluations)
        return _fit_posterior(sample, targets, kernel)

    tasks = [*chain.from_iterable(map_in_threads(search_band, slices, n_threads))]
    posteriors = map_in_threads(fit_process, tasks, n_threads)
    return [Band(band, [result for task, result in zip(tasks, posteriors) if task[0] == band]) for band in slices]


def list_posteriors(bands: list[Band]) -> list[Posterior]:
    return [posterior for band in bands for posterior in band.posteriors]


def collect_errors(bands: list[Band]) -> dict[int, np.ndarray]:
    """Return the held-out errors of each posterior, by its index."""
    return {index: posterior.errors for index, posterior in enumerate(list_posteriors(bands))}


def truncate_bands(bands: list[Band], count: int) -> list[Band]:
    """Keep the first `count` targets."""
    return [
        Band(
            slice(targets.start, min(targets.stop, count)),
            [posterior.truncate_targets(count) for posterior in posteriors],
        )
        for targets, posteriors in bands
        if targets.start < count
    ]


def _select_band(sample: Sample, targets: slice, max_rows: int) -> Sample:
    return sample._replace(targets=sample.targets[:, targets]).select_rows(slice(max_rows))


def _search_kernels(sample: Sample, initial: Kernel | None) -> list[Kernel]:
    """Return a Matern and a squared-exponential kernel."""
    matern_starts = [initial] if initial and not initial.is_squared_exponential else []
    matern = optimize_kernel(sample, initialize_kernel(sample, *matern_starts))
    starts = [matern.convert_to_smooth(0.5), matern.convert_to_smooth(1.2)]
    starts += [initial] if initial and initial.is_squared_exponential else []
    smooth = min((evaluate_kernel(sample, kernel) for kernel in starts), key=lambda kernel: kernel.loss)
    return [matern, optimize_kernel(sample, smooth)]


def _fit_posterior(sample: Sample, targets: slice, kernel: Kernel) -> Posterior:
    posterior = compute_posterior(sample, kernel)
    # If the bound on the coefficients forbids the kernel's noise level, shorter length scales suit a higher one.
    if (min_level := posterior.min_noise_levels[targets].max()) > MAX_NOISE_EXCESS * kernel.noise_level:
        tuning = _select_band(sample, targets, MAX_TUNING_POINTS)
        retuned = compute_posterior(sample, optimize_kernel(tuning, kernel, MAX_REFINEMENT_EVALUATIONS, min_level))
        posterior = min(posterior, retuned, key=lambda candidate: np.linalg.norm(candidate.errors[:, targets]))
    return _remove_optimism(posterior, sample, targets)


def _remove_optimism(posterior: Posterior, sample: Sample, targets: slice) -> Posterior:
    """Raise the held-out errors of the targets that the kernel was tuned for, as Akaike's criterion predicts.

    With p parameters and n independent values, the error on new runs is higher by the fraction p / n.
    """
    norms = np.linalg.norm(sample.targets[:, targets], axis=0) + 1e-100
    n_values = len(np.unique(sample.groups)) * norms.sum() ** 2 / (norms @ norms)
    optimism = min(len(posterior.kernel.log_parameters) / n_values, MAX_OPTIMISM)
    posterior.errors[:, targets] *= 1 + optimism * (SMOOTH_OPTIMISM if posterior.kernel.is_squared_exponential else 1)
    return posterior
