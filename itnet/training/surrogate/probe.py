"""A quick Gaussian process on a few runs, whose held-out errors compare transforms and find diverged runs."""

from typing import NamedTuple

import numpy as np

from itnet.training.surrogate.gaussian_process import (
    Kernel,
    Sample,
    compute_held_out_residuals,
    compute_precision,
    initialize_kernel,
    list_shared_groups,
    optimize_kernel,
)

MAX_PROBE_ROWS, MAX_PROBE_TARGETS = 100, 8
MAX_PROBE_EVALUATIONS = 25
MIN_PROBE_NOISE = 1e-9


class Probe(NamedTuple):
    kernel: Kernel
    residuals: np.ndarray  # (n_rows, n_targets): each target minus its held-out prediction


def standardize_columns(values: np.ndarray) -> np.ndarray:
    centred = values - values.mean(axis=0, dtype=float)
    std = centred.std(axis=0)
    return centred / np.where(std > 1e-13 * np.abs(values).max(axis=0), std, np.inf)


def compress_targets(sample: Sample) -> Sample:
    """Replace the targets by their leading principal scores, up to rotation and scale."""
    targets = sample.targets - sample.targets.mean(axis=0)
    targets /= np.abs(targets).max() or 1.0
    if targets.shape[1] > MAX_PROBE_TARGETS:
        eigenvalues, eigenvectors = np.linalg.eigh(targets @ targets.T)
        targets = (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0)))[:, -MAX_PROBE_TARGETS:]
    return sample._replace(targets=targets)


def tune_probe(sample: Sample, initial: Kernel | None = None) -> Kernel:
    """Return a kernel for the first rows of a shuffled sample: Matern, unless `initial` is not."""
    compressed = compress_targets(sample.select_rows(slice(MAX_PROBE_ROWS)))
    return optimize_kernel(compressed, initial or initialize_kernel(compressed), MAX_PROBE_EVALUATIONS, MIN_PROBE_NOISE)


def fit_probe(sample: Sample, initial: Kernel | None = None) -> Probe:
    kernel = tune_probe(sample, initial)
    precision = compute_precision(sample, kernel)
    coefficients = precision @ (sample.targets - sample.targets.mean(axis=0))
    return Probe(kernel, compute_held_out_residuals(precision, coefficients, list_shared_groups(sample.groups))[0])
