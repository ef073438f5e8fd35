"""The whole fit of an input-training network: model selection on a subsample, then training on all rows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from itnet.runtime.network.net import Net
from itnet.runtime.reducer import Reducer
from itnet.runtime.table import Columns
from itnet.training.checkpoint import Checkpoint
from itnet.training.loop import Session
from itnet.training.network.dataset import TrainingData, quantize_rows
from itnet.training.network.export import FitResult, export_model
from itnet.training.network.first_order import create_first_order_solver
from itnet.training.network.marquardt import ConvergedSolver, LevenbergMarquardt
from itnet.training.network.model_selection import SizeSearch
from itnet.training.network.options import MAX_HIDDEN_WEIGHTS, Options, check_components
from itnet.training.network.reparameterization import (
    build_codebook,
    compute_standardization,
    rescale_outputs,
    select_evenly,
    transform_latent,
)
from itnet.training.network.shard import MAX_POOR_FITS, NetworkRows, Sample, create_sample_shard
from itnet.training.network.subsample import (
    COARSE_ITERATIONS,
    CandidateModel,
    SubsampleTrainer,
    compute_penalties,
    select_better,
)
from itnet.training.preprocessing import outliers
from itnet.training.solvers import Solver

MIN_SEARCH_ROWS = 20  # with fewer, none can be held out
SAMPLE_GROWTH = 8  # from one sample to the next
MAX_SAMPLE_CELLS = 1 << 23
POOR_FIT_RATIO = 25  # a row with this multiple of the expected squared error may be a state that the subsample lacks
MAX_GENERALIZATION_GAP = 5  # from a sample to all rows, in multiples of tol
CODEBOOK_SAMPLE_ROWS = 2000
# These may differ on resuming a checkpoint, or are checked through the scaling.
UNCHECKED_OPTIONS = ("max_iter", "tol", "init", "sensor_weights", "checkpoint")


def fit_reducer(
    X: Any,
    options: Options,
    session: Session | None = None,
    rng: np.random.Generator | None = None,
    row_weights: Any = None,
    previous: Reducer | None = None,
    create_trainer: Callable[..., NetworkTrainer] | None = None,
) -> FitResult:
    """Train a network on `X`, which may have missing values, starting from `previous` if given."""
    session, rng = session or Session(), rng or np.random.default_rng(0)
    with session.phase("prepare"):
        data = TrainingData(X, row_weights, session.n_threads)
        if previous is not None:
            _check_warm_start(previous, data.columns, options)
        data.prepare(options.scaling, options.sensor_weights, options.robust, int(rng.integers(2**31)))
    return (create_trainer or NetworkTrainer)(data, options, session, rng).run(previous)


class NetworkTrainer:
    """The steps of one fit, as listed in docs/algorithms.md. `thresholds` are the outlier limits on residuals."""

    def __init__(self, data: TrainingData, options: Options, session: Session, rng: np.random.Generator) -> None:
        self.data, self.options, self.session, self.rng = data, options, session, rng
        self.thresholds: np.ndarray | None = None
        self.converged_error: float | None = None  # on all rows, if the fit of a sample needs no further training
        self.size_curve: list[tuple[int, int, float]] = []
        self.initial_latent = None if isinstance(options.init, str) else self._validate_init()

    def run(self, previous: Reducer | None) -> FitResult:
        session, options, data = self.session, self.options, self.data
        checkpoint = None if options.checkpoint is None else self._open_checkpoint()
        with session.phase("start"):
            self._set_subsample(data.subsample)
            if checkpoint and checkpoint.model:
                candidate = self._resume_checkpoint(checkpoint)
            else:
                candidate = self._select_candidate() if previous is None else self._warm_start(previous)
                candidate = self._initialize_shards(self._mask_outliers(candidate))
        with session.phase("train"):
            solver, max_iter, save = self._create_solver(candidate), options.max_iter, None
            if checkpoint:
                max_iter = max(1, (max_iter or solver.default_max_iter) - checkpoint.state.get("done", 0))
                save = functools.partial(self._save_checkpoint, checkpoint, solver, candidate)
            session.train(solver, data.n_observed, max_iter, options.tol, save).finish_training()
        with session.phase("finish"):
            result = self._export_model(dataclasses.replace(candidate.net, weights=solver.weights), solver.error)
        if checkpoint and not session.cancelled:
            checkpoint.remove()
        session.report.start, result.size_curve = candidate.initialization, np.reshape(self.size_curve, (-1, 3))
        return result

    def _export_model(self, net: Net, error: float) -> FitResult:
        return export_model(self.data, net, error)

    def _open_checkpoint(self) -> Checkpoint:
        settings = {name: value for name, value in vars(self.options).items() if name not in UNCHECKED_OPTIONS}
        if not settings["circular_components"]:  # as in a format-1 checkpoint
            del settings["circular_components"]
        scaling = self.data.scaling
        return Checkpoint(self.options.checkpoint, settings, np.r_[self.data.n_rows, scaling.centre, scaling.scale])

    def _save_checkpoint(self, checkpoint: Checkpoint, solver: Solver, candidate: CandidateModel) -> None:
        """Save the network and the objective, but no per-row state: resuming projects the rows again."""
        if checkpoint.is_due:
            latent = np.concatenate(self.data.shards.sample_latent(CODEBOOK_SAMPLE_ROWS / self.data.n_rows, 0))
            net = dataclasses.replace(candidate.net, weights=solver.weights, codebook=build_codebook(latent))
            n_iter = checkpoint.state.get("done", 0) + self.session.report.n_iter
            checkpoint.save(net, noise=candidate.noise_variance, limits=self.thresholds, done=n_iter)

    def _resume_checkpoint(self, checkpoint: Checkpoint) -> CandidateModel:
        net, self.thresholds = checkpoint.model, checkpoint.state["limits"]
        self.data.shards.set_residual_thresholds(self.thresholds)
        self.data.shards.project_and_mask(net)
        return CandidateModel("checkpoint", net, net.codebook, checkpoint.state["noise"])

    def _set_subsample(self, sample: Sample) -> None:
        self.sample, data = sample, self.data
        rows = quantize_rows(
            np.clip(data.scaling.transform(sample.values), -outliers.MAX_SCALED_VALUE, outliers.MAX_SCALED_VALUE)
        )
        self.trainer = SubsampleTrainer(rows, sample.weights, data, self.options, self.session, self.rng)
        if self.options.robust:
            self.trainer.mask_suspects()

    def _validate_init(self) -> np.ndarray:
        latent, row_map, n_rows = np.asarray(self.options.init, float), self.data.row_map, self.data.n_input_rows
        if latent.ndim != 2 or len(latent) != n_rows or self.options.n_components not in ("auto", latent.shape[1]):
            raise ValueError(f"init must have the shape ({n_rows}, n_components), not {latent.shape}")
        if not np.isfinite(latent).all():
            raise ValueError("init must be finite")
        if row_map is None:
            return latent
        indices, first_occurrences = np.unique(row_map, return_index=True)
        return latent[first_occurrences[indices >= 0]]

    def _select_candidate(self) -> CandidateModel:
        """Select the sizes and the initialization."""
        data, options, n_hidden = self.data, self.options, self.options.n_hidden
        n_inputs = options.n_components if self.initial_latent is None else self.initial_latent.shape[1]
        min_inputs = max(options.circular_components, default=0) + 1
        if n_inputs != "auto" and n_inputs < min_inputs:
            raise ValueError(f"circular_components has the index {min_inputs - 1}, but n_components is {n_inputs}")
        check_components(
            min_inputs if n_inputs == "auto" else n_inputs,
            data.n_rows,
            int(data.non_constant.sum()),
            data.columns.count,
        )
        if data.n_rows < MIN_SEARCH_ROWS:
            n_inputs = min_inputs if n_inputs == "auto" else n_inputs
            n_hidden = n_inputs + 1 if n_hidden == "auto" else n_hidden
        if "auto" not in (n_inputs, n_hidden):
            return self._select_initialization(n_inputs, n_hidden)
        search = SizeSearch(self.trainer, n_inputs == "auto")
        self.size_curve, best = search.size_curve, None
        if n_inputs == "auto":
            best = search.select_n_components(None if n_hidden == "auto" else n_hidden, options.init)
            n_inputs = best.net.n_inputs
        if best is None or options.n_init > 1:
            size = search.get_ample_hidden_size(n_inputs) if n_hidden == "auto" else n_hidden
            best = self._train_initializations(search.trainer, n_inputs, size)
        return self.trainer.adapt_candidate(search.select_hidden_size(best) if n_hidden == "auto" else best)

    def _select_initialization(self, n_inputs: int, n_hidden: int) -> CandidateModel:
        options, trainer, n_rows = self.options, self.trainer, len(self.trainer.rows)
        if (size := n_hidden * (n_inputs + 1)) > MAX_HIDDEN_WEIGHTS:
            raise ValueError(f"n_hidden * (n_components + 1) is {size}, and the limit is {MAX_HIDDEN_WEIGHTS}")
        skip_training = not (options.robust or options.regularization or options.n_init > 1)
        if skip_training and options.solver != "auto" and (self.initial_latent is not None or options.init != "auto"):
            return trainer.initialize_candidate(n_inputs, n_hidden, self._get_init())
        size = trainer.count_coarse_rows(n_inputs, n_hidden)
        if self.initial_latent is not None or n_rows < 1.5 * size:
            return self._train_initializations(trainer, n_inputs, n_hidden)
        coarse = trainer.select_rows(select_evenly(n_rows, size))
        return trainer.adapt_candidate(self._train_initializations(coarse, n_inputs, n_hidden))

    def _train_initializations(self, trainer: SubsampleTrainer, n_inputs: int, n_hidden: int) -> CandidateModel:
        init, n_init = self._get_init(), self.options.n_init
        restarts = (trainer.train_best_initialization(n_inputs, n_hidden, init) for _ in range(n_init))
        return functools.reduce(select_better, restarts)

    def _get_init(self) -> str | np.ndarray:
        return self.options.init if self.initial_latent is None else self.initial_latent[self.sample.row_indices]

    def _warm_start(self, previous: Reducer) -> CandidateModel:
        net = rescale_outputs(previous.net, previous.scaling, self.data.scaling, self.data.non_constant)
        net = transform_latent(net, compute_standardization(net))
        return self.trainer.adapt_candidate(CandidateModel("warm", net, net.codebook), COARSE_ITERATIONS)

    def _mask_outliers(self, candidate: CandidateModel) -> CandidateModel:
        if self.options.robust and len(self.trainer.rows) >= outliers.MIN_ROWS:
            candidate, self.thresholds = self.trainer.mask_outliers(candidate)
            rows, columns = np.divmod(self.trainer.suspects, self.data.columns.count)
            self.data.shards.set_suspects(self.sample.row_indices[rows], columns)
            self.data.shards.set_residual_thresholds(self.thresholds)
        return candidate

    def _initialize_shards(self, candidate: CandidateModel) -> CandidateModel:
        """Set every row's latent variables. "auto" continues from `candidate`; a named solver restarts untrained."""
        rows, is_whole_table = self.data.shards, len(self.sample.row_indices) == self.data.n_rows
        if self.options.solver == "auto":
            return self._refine_subsample(candidate) if is_whole_table else self._train_progressively(candidate)
        if self.thresholds is not None:
            rows.project_and_mask(candidate.net)  # only a trained network can identify outliers
        candidate = dataclasses.replace(candidate.untrained or candidate, noise_variance=candidate.noise_variance)
        if len(candidate.latent) == self.data.n_rows:
            rows.set_latent(candidate.net, candidate.latent, self.sample.row_indices)
        else:
            rows.project_rows(candidate.net)
        return candidate

    def _refine_subsample(self, candidate: CandidateModel) -> CandidateModel:
        """Train on the subsample to `tol`, then project all rows."""
        candidate = self.trainer.train(candidate, self.options.tol or Options.tol, None)
        self.data.shards.project_and_mask(candidate.net)
        return candidate

    def _train_progressively(self, candidate: CandidateModel) -> CandidateModel:
        """Train on growing samples, then project all rows. Poorly fitted rows are added to the subsample."""
        data = self.data
        candidate, sample_error = self._train_on_samples(candidate, data.subsample[:0])
        error_threshold = POOR_FIT_RATIO * candidate.noise_variance * data.n_observed / data.n_rows
        error, parts, poor_fit_error = data.shards.project_and_mask(candidate.net, error_threshold)
        poor_fits = Sample.concatenate(parts)
        n_poor_fits = len(poor_fits.row_indices)
        if n_poor_fits < 3 or poor_fit_error < 0.1 * error:
            if error / data.n_rows < (1 + MAX_GENERALIZATION_GAP * self.options.tol) * sample_error:
                self.converged_error = error
            return candidate
        poor_fits = poor_fits[select_evenly(n_poor_fits, MAX_POOR_FITS)]
        self._set_subsample(Sample.concatenate([data.subsample, poor_fits]))
        restarted = self._select_initialization(candidate.net.n_inputs, candidate.net.n_hidden)
        candidate = self._mask_outliers(
            select_better(self.trainer.adapt_candidate(candidate, COARSE_ITERATIONS), restarted)
        )
        candidate = self._train_on_samples(candidate, poor_fits)[0]
        data.shards.project_and_mask(candidate.net)
        return candidate

    def _train_on_samples(self, candidate: CandidateModel, extra_rows: Sample) -> tuple[CandidateModel, float]:
        """Also return the error per row of a sample that determines the weights to within `tol`, or 0 if none does."""
        data, tol = self.data, self.options.tol or Options.tol
        candidate, size = self.trainer.train(candidate, tol, None), SAMPLE_GROWTH * len(self.trainer.rows)
        while 3 * size <= data.n_rows and size * data.columns.count <= MAX_SAMPLE_CELLS:
            sample = Sample.concatenate([data.draw_sample(size), extra_rows])
            rows = create_sample_shard(sample.values, sample.weights, data.scaling, data.n_threads)
            rows.set_residual_thresholds(self.thresholds)
            rows.project_and_mask(candidate.net)
            solver = self._create_marquardt(rows, candidate, sample.weights.sum())
            self.session.fit_subsample(solver, data.n_observed * size / data.n_rows, None, tol)
            codebook = build_codebook(rows.unpack_latent())
            net = dataclasses.replace(candidate.net, weights=solver.weights, codebook=codebook)
            candidate = dataclasses.replace(candidate, net=net, damping=solver.damping.value)
            # Fitting p weights to n values leaves a relative excess of p / n in the squared error.
            n_effective = sample.weights.sum() ** 2 / (sample.weights @ sample.weights)
            if net.n_features + 1 < self.options.tol * n_effective * data.observed_fraction[data.non_constant].min():
                return candidate, solver.error / sample.weights.sum()
            size *= SAMPLE_GROWTH
        return candidate, 0.0

    def _create_marquardt(self, rows: NetworkRows, candidate: CandidateModel, n_rows: float) -> LevenbergMarquardt:
        solver = LevenbergMarquardt(
            rows,
            candidate.net,
            n_rows,
            self.data.observed_fraction,
            self.session.n_threads,
            candidate.damping,
            self.options.tol,
        )
        solver.stop_on_small_reduction = self.options.solver == "auto"
        solver.set_penalties(*compute_penalties(candidate.net, candidate.noise_variance, self.options.regularization))
        return solver

    def _create_solver(self, candidate: CandidateModel) -> Solver:
        options, rows, n_rows, net = self.options, self.data.shards, self.data.n_rows, candidate.net
        if self.converged_error is not None:
            return ConvergedSolver(rows, net.weights, self.converged_error)
        if options.solver in ("auto", "lm"):
            return self._create_marquardt(rows, candidate, n_rows)
        return create_first_order_solver(self.data, options, candidate, self.trainer.rows)


def _check_warm_start(previous: Reducer, columns: Columns, options: Options) -> None:
    for name, size in {"n_components": previous.net.n_inputs, "n_hidden": previous.net.n_hidden}.items():
        if getattr(options, name) not in ("auto", size):
            raise ValueError(f"warm_start keeps the earlier fit's {name}={size}: turn it off to change that")
    if options.circular_components != previous.net.circular:
        raise ValueError(f"warm_start keeps the earlier fit's circular_components={list(previous.net.circular)}")
    previous.columns.check_same(columns, "warm_start")
