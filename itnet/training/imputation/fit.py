"""Fit the imputer. A large network is trained only where it can beat the mixtures: on low-noise, low-rank data."""

import dataclasses
from typing import Any

import numpy as np

from itnet.runtime.imputer import Imputer
from itnet.runtime.reducer import Reducer
from itnet.training.imputation.noise_model import IMPUTER_BUDGET, FitBudget
from itnet.training.imputation.pipeline import FitPipeline
from itnet.training.linalg.covariance import compute_residual_variance, fit_gaussian
from itnet.training.loop import Session
from itnet.training.network.dataset import TrainingData
from itnet.training.network.fit import NetworkTrainer
from itnet.training.network.options import Options

TOLERANCE = 0.02
SMALL_COMPONENTS, SMALL_HIDDEN, SMALL_ITERATIONS = 3, 7, 3
MAX_NOISE_FRACTION = 0.05  # of the variance, unexplained by a linear model
MAX_RANK, MIN_EXPLAINED_FRACTION = 8, 0.95
MAX_SAMPLE_ROWS, MAX_SAMPLE_FEATURES = 600, 100


def fit_imputer(
    X: Any, n_components: Any, n_hidden: Any, angles: Any, bounds: Any, session: Session, rng: np.random.Generator
) -> Imputer:
    task = FitPipeline(X, Options(n_components, n_hidden, tol=TOLERANCE), angles, bounds)
    return Imputer(fit_row_model(task, IMPUTER_BUDGET, session, rng))


def fit_row_model(task: FitPipeline, budget: FitBudget, session: Session, rng: np.random.Generator) -> Reducer:
    options = task.options
    with session.phase("prepare"):
        data = TrainingData(task.X, None, session.n_threads)
        data.prepare(options.scaling, None, options.robust, int(rng.integers(2**31)))
        if options.n_components == options.n_hidden == "auto":
            options = _select_size_options(options, data, session.n_threads)
    fitted = NetworkTrainer(data, options, session, rng).run(None)
    return task.complete_model(fitted, budget, session, rng).reducer


def _select_size_options(options: Options, data: TrainingData, n_threads: int) -> Options:
    """Return `options` unchanged for low-noise, low-rank data, and otherwise those of a small, briefly trained net."""
    values, columns = data.subsample.values, np.flatnonzero(data.non_constant)
    X = data.scaling.transform(values[:: -(-len(values) // MAX_SAMPLE_ROWS)])
    X = X[:, columns[:: -(-len(columns) // MAX_SAMPLE_FEATURES)]]
    covariance = fit_gaussian(X, None, n_threads).covariance
    total_variance = np.trace(covariance)
    is_low_noise = compute_residual_variance(covariance, len(X)).sum() < MAX_NOISE_FRACTION * total_variance
    if is_low_noise and np.linalg.eigvalsh(covariance)[-MAX_RANK:].sum() > MIN_EXPLAINED_FRACTION * total_variance:
        return options
    max_observed = int((~np.isnan(values[:, columns])).sum(axis=1).max())
    n_components = max(1, min(SMALL_COMPONENTS, max_observed - 1, data.n_rows - 2))
    return dataclasses.replace(
        options, n_components=n_components, n_hidden=SMALL_HIDDEN, max_iter=SMALL_ITERATIONS, init="pca"
    )
