"""Emulator training: `fit_emulator` implements Surrogate.fit on shards."""

import dataclasses

import numpy as np

from itcore.tiles import TILE_ROWS
from itnet.runtime.surrogate.emulator import Emulator
from itnet.runtime.surrogate.inputs import Categories, InputEncoding
from itnet.runtime.table import Columns, Table
from itnet.training.loop import Session
from itnet.training.surrogate import stacking, validation
from itnet.training.surrogate.domain import MAX_DOMAIN_POINTS, fit_domain
from itnet.training.surrogate.ensemble import STEPS_PER_ROUND, EnsembleSolver
from itnet.training.surrogate.full_batch import fit_full_batch
from itnet.training.surrogate.gaussian_process import Sample
from itnet.training.surrogate.options import SurrogateOptions
from itnet.training.surrogate.probe import tune_probe
from itnet.training.surrogate.problem import MAX_SMALL_ROWS, Problem
from itnet.training.surrogate.processes import (
    MAX_POINTS,
    Band,
    collect_errors,
    fit_bands,
    list_posteriors,
    truncate_bands,
)
from itnet.training.surrogate.shard import (
    MAX_BATCH_TILES,
    Folds,
    FoldSplit,
    RunSample,
    RunShard,
    SurrogateShard,
    create_annotations,
    draw_sample,
)
from itnet.training.surrogate.stacking import NETS, Stack

N_FOLDS = 4
MAX_FOLDED_ROWS = 40_000  # of a large set without groups; the others are never held out
MIN_VALIDATION_ROWS, MAX_VALIDATION_ROWS, MAX_CHECKED_ROWS = 5, 2000, 50_000
MAX_FEW_GROUPS, MAX_VALIDATION_PARTS = 500, 8
NEGLIGIBLE_FRACTION = 0.003  # of the processes' squared error
MAX_UNPROVEN_COMPONENTS = 32
# The model averages nets on all rows, whereas held-out errors are of one net on fewer rows: see `select_stack`.
NET_DISCOUNT, TRIAL_DISCOUNT = 0.35, 0.2  # the second is added in a trial, which validates on only half of the rows
NET_OPTIMISM_RUNS = 60  # the held-out rows also regularize and stop the nets; with this many, that cancels the discount


def fit_emulator(
    rows: SurrogateShard,
    inputs: Columns,
    outputs: Columns,
    options: SurrogateOptions,
    session: Session,
    rng: np.random.Generator,
    categories: Categories = (),
    n_groups: int | None = None,
) -> Emulator:
    """`n_groups` is the number of group codes in the shards' annotations, if they have any."""
    encoding = InputEncoding(tuple(map(tuple, categories)) or ((),) * inputs.count, np.zeros(inputs.count))
    with session.phase("encode"):
        problem = Problem(rows, inputs, encoding, outputs, options, session, rng)
    model = _DefaultTrainer(problem, n_groups).fit_model() if options.solver == "auto" else fit_full_batch(problem)
    if options.non_negative is True:
        model = validation.clip_outputs(model, np.ones(outputs.count, bool))
    if problem.checkpoint and not session.cancelled:
        problem.checkpoint.remove()
    return model


class _DefaultTrainer:
    """Fits Gaussian processes, and nets unless a trial shows that they cannot compete; stacks and validates."""

    def __init__(self, problem: Problem, n_groups: int | None) -> None:
        self.problem, self.options, self.session = problem, problem.options, problem.session
        self.split, self.folds, self.n_nets = _plan_validation(problem.shard_sizes, n_groups, self.options)
        with self.session.phase("encode"):
            self.held_out, self.process_runs = self._select_runs(n_groups is not None)
        self.row_folds = self.split.assign_folds(self.held_out.fold_keys)
        if problem.is_small:  # a fold is empty if all runs of its groups failed
            self.folds = [fold for fold in self.folds if fold is None or fold in self.row_folds]
        self.bands: list[Band] = []
        if problem.is_small and len(self.folds) - self.n_nets < 2:
            raise ValueError("validation holds out whole groups, but fewer than 2 of its folds have a run with outputs")
        n_runs = n_groups or problem.n_rows
        self.net_discount = NET_DISCOUNT * (1 - NET_OPTIMISM_RUNS / n_runs) if problem.is_small else 0.0
        is_automatic = self.options.n_components == "auto" and self.options.rotation is None
        self.can_truncate = is_automatic and self.options.has_default_nets and problem.is_small

    def fit_model(self) -> Emulator:
        problem, session = self.problem, self.session
        has_validation = len(self.held_out.X) >= MIN_VALIDATION_ROWS
        uses_processes = problem.uses_processes and has_validation
        is_complete = problem.summary.n_incomplete == 0  # otherwise the nets impute the processes' targets
        has_trial = uses_processes and problem.is_small and is_complete and self.options.has_default_nets
        stack = None
        if has_trial:
            with session.phase("stack"):
                self._fit_processes(problem.create_emulator())
                stack = self._stack_processes()
        with session.phase("train"):
            problem.rows.encode_rows(problem.transform, problem.network, self.split, list(set(self.folds)))
            nets = self._train_after_trial(stack) if stack else self._train_ensemble(self.folds)
        model = problem.create_emulator(None if nets is None else nets[: self.n_nets])
        if not has_validation or (session.cancelled and not self.bands):
            return model
        with session.phase("stack"):
            if uses_processes and not self.bands:
                self._fit_processes(model)
            sample = self._encode_runs(model, self.held_out)
            if nets is not None:
                stack = self._select_stack(model, nets, sample)
            assert stack is not None
            model = self._apply_stack(model, stack)
        with session.phase("validate"):
            return self._validate_model(model, sample.targets, stack)

    def _select_runs(self, has_groups: bool) -> tuple[RunSample, RunSample]:
        """Return the validation runs and the runs of the processes. In a small set, each is all of the runs."""
        problem, sample = self.problem, self.problem.sample
        if problem.is_small:
            runs = sample if len(sample.X) == problem.n_rows else draw_sample(problem.rows, 1)
            return runs, runs
        n_held_out = (problem.n_rows if has_groups else min(problem.n_rows, MAX_FOLDED_ROWS)) / self.split.n_folds
        training_rows = np.flatnonzero(self.split.assign_folds(sample.fold_keys) != 0)
        fraction = min(len(sample.X), MAX_VALIDATION_ROWS) / n_held_out
        held_out = draw_sample(problem.rows, fraction, self.split).select_rows(slice(MAX_VALIDATION_ROWS))
        return held_out, sample.select_rows(training_rows[:MAX_POINTS])

    def _encode_runs(self, model: Emulator, runs: RunSample) -> Sample:
        """Return features, and targets without their offset. Missing outputs default to the nets' predictions."""
        transform = self.problem.transform
        layer, outputs = transform.layer, transform.scale_outputs(runs.Y)
        if np.isnan(outputs).any():
            fitted = model.predict_table_targets(Table(runs.X), 1)
            targets = fitted + layer.encode(outputs - layer.inverse_transform(fitted) + layer.mean) - layer.offset
        else:
            targets = layer.encode(outputs)
        return runs.convert_to_sample(transform.scale_inputs(runs.X), targets - layer.offset)

    def _fit_processes(self, model: Emulator) -> None:
        self.process_sample = self._encode_runs(model, self.process_runs)
        self.bands = fit_bands(
            self.process_sample, self.problem.probe_kernel, self.problem.is_field, self.session.n_threads
        )

    def _stack_processes(self) -> Stack:
        """Also drop the components that would be negligible even if the nets were much better than the processes."""
        layer = self.problem.transform.layer
        stack = stacking.select_stack(self.bands, collect_errors(self.bands), self.held_out.weights, layer)
        if not self.can_truncate or self.problem.saved_state:
            return stack
        targets, errors = self.process_sample.targets, stack.errors
        tail_losses = np.cumsum((targets**2).sum(axis=0)[::-1])[::-1]
        n_significant = np.count_nonzero(tail_losses > NEGLIGIBLE_FRACTION * (errors**2).sum())
        count = max(stacking.count_useful_targets(targets, errors, layer), min(n_significant, MAX_UNPROVEN_COMPONENTS))
        self.problem.set_transform(stacking.truncate_transform(self.problem.transform, count))
        self.process_sample = self.process_sample._replace(targets=targets[:, :count])
        self.bands = truncate_bands(self.bands, count)
        return stack.truncate_targets(count)

    def _train_after_trial(self, process_stack: Stack) -> np.ndarray | None:
        """Train half of the validation nets, and the other nets only if those would improve on the processes."""
        n_trial_nets, weights = (len(self.folds) - self.n_nets) // 2, self.held_out.weights
        folds, trial_folds = self.folds[:-n_trial_nets], self.folds[-n_trial_nets:]
        rival_loss = float(weights @ process_stack.errors**2 @ self.problem.network.loss_weights)
        rival_loss /= len(weights)
        trial_nets = self._train_ensemble(trial_folds, rival_loss, is_trial=True)
        errors = collect_errors(self.bands)
        errors[NETS] = self._predict_held_out(trial_nets, trial_folds) - self.process_sample.targets
        row_weights = weights * np.isin(self.row_folds, np.array(trial_folds))
        stack = stacking.select_stack(
            self.bands, errors, row_weights, self.problem.transform.layer, self.net_discount + TRIAL_DISCOUNT
        )
        if self.session.cancelled or not (NETS in stack.weights or self.problem.saved_state):
            return None
        return np.vstack([self._train_ensemble(folds, rival_loss), trial_nets])

    def _train_ensemble(self, folds: Folds, rival_loss: float = np.inf, is_trial: bool = False) -> np.ndarray:
        """A trial is not saved in the checkpoint."""
        problem, options, layer = self.problem, self.options, self.problem.transform.layer
        penalty = None if options.penalty == "auto" else options.penalty
        n_rounds = options.max_iter or _get_default_rounds(problem.shard_sizes)
        n_threads = self.session.n_threads if len(set(self.folds)) > 1 else 1  # otherwise the kernel divides each step
        arguments = problem.rows, problem.n_rows, problem.network, folds, n_rounds, penalty, n_threads, problem.rng
        solver = EnsembleSolver(*arguments, rival_loss, self._split_validation_groups())
        if problem.saved_state and not is_trial:
            solver.set_state(problem.saved_state)
        max_iter, tol = n_rounds - solver.n_steps // STEPS_PER_ROUND, 1e-3 if options.tol is None else options.tol
        after_step = None if is_trial else lambda: problem.save_checkpoint(solver.get_state)
        self.session.train(solver, 1, max_iter, tol, after_step)
        if self.session.report.stop_reason == "converged":
            solver.anneal_learning_rate()
        return solver.prune_output_units(layer.rotation**2 @ layer.variance)

    def _split_validation_groups(self) -> list[RunShard]:
        """Return parts of a large set's few held-out groups, so that one extrapolated group does not stop the nets."""
        if self.problem.is_small or None not in self.folds:
            return []
        runs, parts = self.held_out, []
        part_indices = np.unique(runs.groups, return_inverse=True)[1] % MAX_VALIDATION_PARTS
        for index in np.unique(part_indices):
            X, Y, weights, *_ = runs.select_rows(part_indices == index)
            annotations = create_annotations(len(X))
            annotations[:, 1] = weights
            parts.append(RunShard(X, Y, 0, 1, annotations))
            parts[-1].encode_rows(self.problem.transform, self.problem.network, FoldSplit(1, len(X)), [0])
        return parts

    def _predict_held_out(self, nets: np.ndarray, folds: Folds) -> np.ndarray:
        """Return each held-out row's targets, without their offset, from the nets that excluded it; else zeros."""
        layer = self.problem.transform.layer
        targets = np.zeros((len(self.row_folds), len(layer.offset)))
        for fold in set(self.row_folds.tolist()).intersection(folds):
            model, rows = self.problem.create_emulator(nets[np.array(folds) == fold]), self.row_folds == fold
            targets[rows] = model.predict_table_targets(Table(self.held_out.X[rows]), 1) - layer.offset
        return targets

    def _select_stack(self, model: Emulator, nets: np.ndarray, held_out: Sample) -> Stack:
        net_errors = self._predict_held_out(nets, self.folds) - held_out.targets
        nets_only, errors = Stack([], {NETS: np.ones(model.sizes[-1])}, net_errors), {}
        if not self.bands:
            return nets_only
        for member, posterior in enumerate(list_posteriors(self.bands)):
            if self.problem.is_small:
                errors[member] = posterior.errors
            else:
                predicted = stacking.predict_posterior(posterior, self.process_sample.points, held_out.points)
                errors[member] = predicted - held_out.targets
        errors[NETS] = net_errors
        stack = stacking.select_stack(
            self.bands, errors, held_out.weights, self.problem.transform.layer, self.net_discount
        )
        if self.problem.is_small:
            return stack
        # On a large set the processes see only a sample, and can miss a rare event that the nets model.
        runs = self.problem.sample.select_rows(slice(MAX_CHECKED_ROWS))
        stacked_error, net_error = (
            candidate.errors(candidate.data_transform.input_encoding.decode(runs.X), runs.Y, 1).target
            for candidate in (self._apply_stack(model, stack), model)
        )
        return stack if stacked_error < 1.2 * net_error else nets_only

    def _apply_stack(self, model: Emulator, stack: Stack) -> Emulator:
        return stacking.apply_stack(model, stack, self.process_sample.points) if stack.posteriors else model

    def _validate_model(self, model: Emulator, targets: np.ndarray, stack: Stack) -> Emulator:
        problem, transform, predicted_targets = self.problem, self.problem.transform, targets + stack.errors
        if self.can_truncate:
            count = stacking.count_useful_targets(targets, stack.errors, transform.layer)
            model, predicted_targets[:, count:] = stacking.truncate_model(model, count), 0
        predicted = transform.layer.inverse_transform(predicted_targets + transform.layer.offset)
        held_out = validation.HeldOut(self.held_out, predicted / transform.sqrt_output_weight)
        kernel = None
        if self.options.gaussian_process:  # otherwise the model must not hold training inputs
            kernel = stack.main_kernel or tune_probe(self._encode_runs(model, self.held_out))
            sample = problem.sample.select_rows(slice(MAX_DOMAIN_POINTS))
            failed = np.concatenate(problem.rows.sample_excluded_inputs(min(1, len(sample.X) / problem.n_rows)))
            features, failed_features = map(transform.scale_inputs, (sample.X, failed[: 4 * MAX_DOMAIN_POINTS]))
            model = dataclasses.replace(model, domain=fit_domain(features, sample.groups, failed_features))
        error_model, std = validation.fit_error_model(model, held_out, kernel, problem.n_rows, self.session.n_threads)
        model = dataclasses.replace(model, error_model=error_model)
        if self.options.non_negative == "auto":
            is_clipped = validation.find_non_negative_outputs(model, self.held_out, problem.summary.output_minimum)
            model = validation.clip_outputs(model, is_clipped)
        report = validation.summarize_validation(model, held_out, std, problem.summary)
        return dataclasses.replace(model, validation=report)


def _plan_validation(
    shard_sizes: list[int], n_groups: int | None, options: SurrogateOptions
) -> tuple[FoldSplit, Folds, int]:
    """Return the split, the fold that each net excludes, and the number of leading nets that form the model.

    On a small set, validation nets regularize the nets that train on all rows. On a large set, all nets exclude fold 0,
    unless it has so few groups that the model needs them all.
    """
    n_rows = sum(shard_sizes)
    n_nets = (2 if n_rows <= MAX_SMALL_ROWS else 1) if options.n_nets == "auto" else options.n_nets
    if n_rows > MAX_SMALL_ROWS:
        split = FoldSplit(10, n_groups) if n_groups else FoldSplit(20, MAX_FOLDED_ROWS // len(shard_sizes) + 1)
        has_few_groups = n_groups is not None and n_groups <= MAX_FEW_GROUPS
        return split, [*[None] * n_nets, 0] if has_few_groups else [0] * n_nets, n_nets
    n_folds = min(N_FOLDS, n_groups or max(shard_sizes))
    return FoldSplit(n_folds, n_groups or n_rows), [*[None] * n_nets, *range(n_folds)], n_nets


def _get_default_rounds(shard_sizes: list[int]) -> int:
    """Return the rounds for 600-4,000 steps, by the row count, or for 15 epochs if that is more."""
    n_rows, epoch_steps = sum(shard_sizes), np.mean(shard_sizes) / (MAX_BATCH_TILES * TILE_ROWS)
    steps = max(np.clip(n_rows * (0.6 if n_rows <= MAX_SMALL_ROWS else 1.2), 600, 4000), 15 * epoch_steps)
    return int(steps / STEPS_PER_ROUND)
