"""Choose logarithms of inputs, and logarithms or square roots of outputs, by the held-out error of a probe."""

from itertools import product
from typing import NamedTuple

import numpy as np

from itnet.runtime.surrogate.inputs import InputEncoding
from itnet.runtime.surrogate.transform import apply_power, differentiate_inverse_power, invert_power
from itnet.runtime.threads import map_in_threads
from itnet.training.surrogate.gaussian_process import Kernel, Sample, evaluate_kernel
from itnet.training.surrogate.output_weights import MAX_SEPARATE_OUTPUTS
from itnet.training.surrogate.probe import MAX_PROBE_ROWS, compress_targets, fit_probe, standardize_columns

MIN_RUNS = 12
MAX_ROWS, MAX_COLUMNS = 200, 200
MAX_SEARCHED_INPUTS = 40  # beyond it, inputs are not tried one by one
MIN_INPUT_RATIO = 1.3  # of maximum to minimum; below it, a logarithm is nearly linear
MAX_ERROR_RATIO = 0.95  # a transform must lower the held-out error to this fraction


class Transforms(NamedTuple):
    encoding: InputEncoding
    exponents: np.ndarray  # of each output: 1, 0.5, or 0 for its logarithm
    kernel: Kernel | None = None  # a kernel for the transformed runs


class _Trial(NamedTuple):
    log_scale: np.ndarray
    exponents: np.ndarray
    kernel: Kernel
    losses: np.ndarray  # the held-out squared error of each output, in its own units


def is_log_uniform(X: np.ndarray) -> np.ndarray:
    """Return whether each column is positive, and clearly closer to uniform after a logarithm."""
    ordered = np.sort(X, axis=0).astype(float)
    is_positive = ordered[0] > 0
    deviations = []
    for values in (ordered, np.log(np.where(is_positive, ordered, 1))):
        fractions = (values - values[0]) / np.maximum(values[-1] - values[0], 1e-300)
        deviations.append(np.abs(fractions - np.linspace(0, 1, len(X))[:, None]).mean(axis=0))
    return is_positive & (deviations[1] + 0.5 / np.sqrt(len(X)) < deviations[0])


def choose_transforms(
    runs: Sample,
    fixed: Transforms,
    minimum: np.ndarray,
    search_inputs: bool,
    search_outputs: np.ndarray,
    n_threads: int,
) -> Transforms:
    """`runs` are shuffled and complete. `minimum` is each output's over all runs; `search_outputs` is a mask."""
    if len(runs.points) < MIN_RUNS:
        return fixed
    search = _Search(runs.select_rows(slice(MAX_ROWS)), fixed)
    scales = _list_log_scales(runs.points, fixed.encoding) if search_inputs else np.zeros((1, runs.points.shape[1]))
    matern = search.run_trial(fixed.encoding.log_scale, fixed.exponents, None)
    smooth = search.run_trial(fixed.encoding.log_scale, fixed.exponents, matern.kernel.convert_to_smooth(0.8))
    best = search.select_trial([matern, smooth])
    input_candidates = [scales[0] * is_log_uniform(runs.points), scales[0]]
    output_candidates = [fixed.exponents]
    for exponent, is_valid in ((0.5, minimum >= 0), (0.0, minimum > 0)):
        # Mixing transforms within a field would raise its rank.
        if len(minimum) <= MAX_SEPARATE_OUTPUTS or is_valid[search_outputs].all():
            output_candidates.append(np.where(search_outputs & is_valid, exponent, fixed.exponents))
    candidates = product(
        _remove_duplicates([fixed.encoding.log_scale, *input_candidates]), _remove_duplicates(output_candidates)
    )
    arguments = [(*candidate, best.kernel) for candidate in candidates][1:]  # the first is `best`
    trials = [best, *map_in_threads(lambda trial: search.run_trial(*trial), arguments, n_threads)]
    best = search.select_trial(trials)
    if 1 < len(minimum) <= MAX_SEPARATE_OUTPUTS:
        rivals = [trial for trial in trials if trial.log_scale is best.log_scale]
        losses = [
            trial.losses / np.where(trial.exponents == fixed.exponents, 1, MAX_ERROR_RATIO**2) for trial in rivals
        ]
        exponents = np.choose(np.argmin(losses, axis=0), [trial.exponents for trial in rivals])
        best = search.run_trial(best.log_scale, exponents, best.kernel)
    if scales.any() and len(best.log_scale) <= MAX_SEARCHED_INPUTS:
        log_scale = search.search_log_scales(best, scales)
        if (log_scale != best.log_scale).any():
            best = search.select_trial([best, search.run_trial(log_scale, best.exponents, best.kernel)])
    return Transforms(InputEncoding(fixed.encoding.categories, best.log_scale), best.exponents, best.kernel)


def _remove_duplicates(arrays: list[np.ndarray]) -> list[np.ndarray]:
    return [array for index, array in enumerate(arrays) if not any((array == other).all() for other in arrays[:index])]


def _list_log_scales(X: np.ndarray, encoding: InputEncoding) -> np.ndarray:
    """Return candidate log scales, (3, n_inputs): a logarithm, one that is linear in the lowest decade, and none."""
    magnitudes = np.abs(X).astype(float)
    smallest, largest = np.where(magnitudes > 0, magnitudes, np.inf).min(axis=0), magnitudes.max(axis=0)
    is_positive = (X > 0).all(axis=0)
    spans_decades = np.median(magnitudes, axis=0) < 0.05 * largest
    is_candidate = ~encoding.is_categorical & (largest > MIN_INPUT_RATIO * smallest) & (is_positive | spans_decades)
    logarithm = np.where(is_candidate, np.maximum(smallest / np.where(is_positive, 10, 1), 1e-100 * largest), 0)
    return np.array([logarithm, np.where(is_candidate & (largest > 20 * smallest), largest / 10, 0), 0 * logarithm])


class _Search:
    """Errors are in the outputs' units after the user's own logarithms: standardized, if there are few outputs."""

    def __init__(self, runs: Sample, fixed: Transforms) -> None:
        self.runs, self.fixed = runs, fixed
        self.columns = slice(None, None, -(-runs.targets.shape[1] // MAX_COLUMNS))
        self.outputs = apply_power(runs.targets[:, self.columns].astype(float), fixed.exponents[self.columns])
        self.is_separate = runs.targets.shape[1] <= MAX_SEPARATE_OUTPUTS
        std = self.outputs.std(axis=0)
        is_varying = standardize_columns(self.outputs).any(axis=0)
        self.inverse_scale = is_varying / np.maximum(std if self.is_separate else std.max(), 1e-300)

    def _create_sample(self, log_scale: np.ndarray, exponents: np.ndarray) -> tuple[Sample, np.ndarray, np.ndarray]:
        """Return the sample, the exponents of its columns, and the factor by which each column was scaled."""
        features = InputEncoding(self.fixed.encoding.categories, log_scale).encode(self.runs.points)
        exponents = np.where(self.fixed.exponents == 1, exponents, 1)[self.columns]
        factors = self.inverse_scale * compute_unit_factors(self.outputs, exponents)
        targets = apply_power(self.outputs, exponents) * factors
        return self.runs._replace(points=standardize_columns(features), targets=targets), exponents, factors

    def run_trial(self, log_scale: np.ndarray, exponents: np.ndarray, initial: Kernel | None) -> _Trial:
        sample, column_exponents, factors = self._create_sample(log_scale, exponents)
        kernel, residuals = fit_probe(sample, initial)
        predicted = invert_power((sample.targets - residuals) / np.where(factors > 0, factors, 1), column_exponents)
        errors = np.clip((predicted - self.outputs) * self.inverse_scale, -1e50, 1e50)
        return _Trial(log_scale, exponents, kernel, self.runs.weights @ errors**2)

    def select_trial(self, trials: list[_Trial]) -> _Trial:
        """Return the trial with the least error, with a penalty for each kind of transform that it uses."""

        def compute_penalized_error(trial: _Trial) -> float:
            n_kinds = int(trial.log_scale.any()) + int((trial.exponents != self.fixed.exponents).any())
            return np.sqrt(trial.losses.sum()) / MAX_ERROR_RATIO**n_kinds

        return min(trials, key=compute_penalized_error)

    def search_log_scales(self, trial: _Trial, candidates: np.ndarray) -> np.ndarray:
        """Change one input at a time, by the marginal likelihood under the trial's kernel."""
        rows = slice(MAX_PROBE_ROWS)
        compressed = compress_targets(self._create_sample(trial.log_scale, trial.exponents)[0].select_rows(rows))

        def compute_loss(log_scale: np.ndarray) -> float:
            features = InputEncoding(self.fixed.encoding.categories, log_scale).encode(self.runs.points)
            return evaluate_kernel(compressed._replace(points=standardize_columns(features)[rows]), trial.kernel).loss

        best, best_loss = trial.log_scale, compute_loss(trial.log_scale)
        for column, scales in enumerate(candidates.T):
            for scale in np.setdiff1d(scales, best[column]):
                changed = np.where(np.arange(len(best)) == column, scale, best)
                if (loss := compute_loss(changed)) < best_loss - 1 / len(compressed.points):
                    best, best_loss = changed, loss
        return best


def compute_unit_factors(Y: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    """Return the factor that converts a small error in each transformed output into the units of Y, on average."""
    if (exponents == 1).all():
        return np.ones(len(exponents))
    factors = np.sqrt(np.nanmean(differentiate_inverse_power(Y.astype(float), exponents) ** 2, axis=0))
    return np.where(factors > 0, factors, 1)
