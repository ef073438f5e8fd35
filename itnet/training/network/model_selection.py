"""Selection of n_components and n_hidden, on masked cells of held-out blocks of the subsample."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from itnet.runtime.network.net import N_OUTPUT_FOLDS
from itnet.runtime.threads import map_in_threads
from itnet.training.loop import Session
from itnet.training.network.initialization import add_hidden_units
from itnet.training.network.reparameterization import select_evenly
from itnet.training.network.subsample import COARSE_PROJECTION_TOLERANCE, CandidateModel, SubsampleTrainer
from itnet.training.preprocessing.scaling import compute_quantiles
from itnet.training.preprocessing.splits import assign_block_folds

COMPONENT_GRID = (1, 2, 3, 4, 5, 6, 8, 10, 13, 16)
HIDDEN_GRID = (11, 16, 24, 36, 54)
AMPLE_HIDDEN = 24  # with few units, extra components would win by modelling the curvature
MAX_SEARCH_WEIGHTS = 260  # in the hidden layer; more make a fit slow
MAX_TRAINING_ROWS = 1200
MAX_BATCH_SIZE = 4  # sizes trained at once; more would mostly be discarded
# One fold of contiguous blocks is held out. A small one suffices for n_hidden, and spares small regimes.
N_BLOCKS, N_COMPONENT_FOLDS, N_HIDDEN_FOLDS = 40, 4, 8
SEARCH_TOLERANCE = 0.25  # the right number of components shows within a few iterations
MAX_COLUMNS_FOR_DISTANCE = 8
MAX_TIE_RATIO = 3
MAX_NOISE_FLOOR = 0.1  # in standard deviations; a higher plateau may be a local minimum


class MinImprovement(NamedTuple):
    """The error reduction required of a larger size. `absolute` matters when there is little noise."""

    relative: float
    absolute: float


class ValidatedModel(NamedTuple):
    candidate: CandidateModel
    holdout: float  # the error on masked cells
    distance: float  # of complete rows from the manifold, per residual dimension; infinite with many columns


COMPONENT_IMPROVEMENT, HIDDEN_IMPROVEMENT = MinImprovement(0.03, 0.003), MinImprovement(0.03, 0.0001)
AMPLE_IMPROVEMENT = MinImprovement(0.01, 0.0001)  # over a small network


class SizeSearch:
    """`size_curve` collects (n_components, n_hidden, held-out error) for each network tried."""

    def __init__(self, trainer: SubsampleTrainer, selects_components: bool) -> None:
        n_folds = N_COMPONENT_FOLDS if selects_components else N_HIDDEN_FOLDS
        is_held_out = assign_block_folds(len(trainer.rows), n_folds, N_BLOCKS) == 1
        indices, n_rows = np.flatnonzero(~is_held_out), trainer.count_coarse_rows(3, AMPLE_HIDDEN)
        self.trainer = trainer.select_rows(indices[select_evenly(len(indices), min(n_rows, MAX_TRAINING_ROWS))])
        self.held_out, self.non_constant = trainer.masked_rows[is_held_out], trainer.data.non_constant
        # Similar columns go to different folds, in an order that the data define.
        loadings = np.nan_to_num(trainer.masked_rows).T @ trainer.embedder.get_pca_scores(1)[:, 0]
        self.column_folds = np.argsort(np.argsort(np.abs(loadings))) % N_OUTPUT_FOLDS
        self.size_curve: list[tuple[int, int, float]] = []

    def get_ample_hidden_size(self, n_components: int) -> int:
        return max(n_components + 1, min(AMPLE_HIDDEN, len(self.trainer.rows) // 8))

    def select_n_components(self, n_hidden: int | None, init: str) -> CandidateModel:
        """Increase the size until two consecutive sizes bring no improvement, or one, at the noise floor."""
        trainer = self.trainer
        min_size = max(trainer.options.circular_components, default=0) + 1
        max_size = min(self.non_constant.sum() - 1, len(trainer.rows) // 5)
        sizes = [min_size, *(size for size in COMPONENT_GRID if min_size < size <= max_size)]
        models = self._train_sizes(sizes, n_hidden, init)
        best, previous, failures = next(models), None, 0
        for larger in models:
            if self._is_improvement(larger, best, COMPONENT_IMPROVEMENT):
                best, previous, failures = larger, best, 0
                continue
            failures += 1
            noise_std, best_std = np.sqrt([larger.candidate.noise_variance, best.candidate.noise_variance])
            is_at_noise_floor = best_std < MAX_NOISE_FLOOR and noise_std > 0.9 * best_std
            if failures == 2 or is_at_noise_floor or trainer.session.cancelled:
                break
        # With little noise, the last component may only have made up for brief training.
        if previous and best.holdout < MAX_NOISE_FLOOR and previous.holdout < MAX_TIE_RATIO * best.holdout:
            previous, best = (self._train_and_validate(model.candidate) for model in (previous, best))
            best = best if self._is_improvement(best, previous, COMPONENT_IMPROVEMENT) else previous
        while (size := best.candidate.net.n_inputs - 1) >= min_size and size not in COMPONENT_GRID:
            smaller = next(self._train_sizes([size], n_hidden, init))
            if self._is_improvement(best, smaller, COMPONENT_IMPROVEMENT):
                break
            best = smaller
        return best.candidate

    def _train_sizes(self, sizes: list[int], n_hidden: int | None, init: str) -> Iterator[ValidatedModel]:
        """Yield a model per number of components. A few are trained at once, unless someone observes the progress."""
        session = self.trainer.session
        batch_size = 1 if session.callback or session.verbose else min(session.n_threads, len(sizes), MAX_BATCH_SIZE)

        def train_size(n_components: int) -> ValidatedModel:
            own_session = session if batch_size == 1 else Session(session.n_threads // batch_size)
            trainer = self.trainer.fork((self.trainer.data.seed, n_components), own_session)
            size = self.get_ample_hidden_size(n_components) if n_hidden is None else n_hidden
            candidate = trainer.train_best_initialization(n_components, size, init, SEARCH_TOLERANCE)
            return self._validate_model(candidate, own_session.n_threads)

        for batch in itertools.batched(sizes, batch_size, strict=False):
            yield from map(self._record_model, map_in_threads(train_size, batch, batch_size))

    def select_hidden_size(self, ample: CandidateModel) -> CandidateModel:
        """Return a small network if it is as good as `ample`; otherwise add units while that pays."""
        trainer, sizes = self.trainer, list_hidden_sizes(ample.net.n_inputs, len(self.trainer.rows))
        best = self._train_and_validate(ample)
        for size in [size for size in sizes if size < ample.net.n_hidden][:1]:
            untrained = trainer.create_candidate(ample.initialization, best.candidate.latent, size)
            small = self._train_and_validate(
                dataclasses.replace(untrained, noise_variance=best.candidate.noise_variance)
            )
            if not self._is_improvement(best, small, AMPLE_IMPROVEMENT):
                return small.candidate
        for size in [size for size in sizes if size > ample.net.n_hidden and not trainer.session.cancelled]:
            net = add_hidden_units(best.candidate.net, size, best.candidate.latent, trainer.rng)
            larger = self._train_and_validate(dataclasses.replace(best.candidate, net=net, untrained=None))
            if not self._is_improvement(larger, best, HIDDEN_IMPROVEMENT):
                break
            best = larger
        return best.candidate

    def _train_and_validate(self, candidate: CandidateModel) -> ValidatedModel:
        return self._record_model(self._validate_model(self.trainer.train(candidate), self.trainer.session.n_threads))

    def _record_model(self, model: ValidatedModel) -> ValidatedModel:
        self.size_curve.append((model.candidate.net.n_inputs, model.candidate.net.n_hidden, model.holdout))
        return model

    def _validate_model(self, candidate: CandidateModel, n_threads: int) -> ValidatedModel:
        net, n_columns = candidate.net, int(self.non_constant.sum())
        errors = net.compiled.compute_holdout_errors(
            self.held_out, self.column_folds, np.empty_like(self.held_out), n_threads, COARSE_PROJECTION_TOLERANCE
        )
        holdout, distance = _compute_robust_rms(errors[:, self.non_constant]), np.inf
        if n_columns <= MAX_COLUMNS_FOR_DISTANCE:
            residuals = (net.reconstruct(self.held_out, n_threads) - self.held_out)[:, self.non_constant]
            distance = _compute_robust_rms(
                np.sqrt(np.sum(residuals**2, axis=1, keepdims=True) / max(n_columns - net.n_inputs, 1))
            )
        return ValidatedModel(candidate, holdout, distance)

    def _is_improvement(self, larger: ValidatedModel, smaller: ValidatedModel, min_improvement: MinImprovement) -> bool:
        """With few columns a masked cell can have several solutions, so the distance to the manifold also counts."""

        def is_lower(error: float, reference: float, relative: float) -> bool:
            return error < min((1 - relative) * reference, reference - min_improvement.absolute)

        n_inputs = larger.candidate.net.n_inputs
        n_steps = 2 if n_inputs > smaller.candidate.net.n_inputs + 1 else 1  # a jump in size must gain more
        is_ambiguous = self.non_constant.sum() < 2 * n_inputs + 2
        if n_inputs == smaller.candidate.net.n_inputs and is_ambiguous and larger.distance < np.inf:
            return is_lower(larger.distance, smaller.distance, min_improvement.relative)
        lower_holdout = is_lower(larger.holdout, smaller.holdout, 1 - (1 - min_improvement.relative) ** n_steps)
        return lower_holdout or is_lower(larger.distance, smaller.distance, 0.6)


def list_hidden_sizes(n_components: int, n_rows: int) -> list[int]:
    max_size = min(n_rows / 4, max(MAX_SEARCH_WEIGHTS / (n_components + 1), 2.5 * n_components))
    return [size for size in HIDDEN_GRID if 1.5 * n_components < size <= max_size]


def _compute_robust_rms(errors: np.ndarray) -> float:
    """Return the geometric mean of the columns' RMS errors, so that an unpredictable column does not dominate.

    Errors are clipped at each column's 98th percentile, so that outliers and ambiguous rows do not dominate either.
    """
    sizes = np.abs(errors[:, ~np.isnan(errors).all(axis=0)])
    if not sizes.size:
        return np.inf
    squares = np.nanmean(np.minimum(sizes, compute_quantiles(sizes, 0.98)) ** 2, axis=0)
    return float(np.exp(np.log(squares + 1e-8).mean() / 2))
