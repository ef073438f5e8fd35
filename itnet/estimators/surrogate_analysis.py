"""The methods of Surrogate that analyse a fitted model: sensitivity, calibration and the choice of new runs."""

import warnings
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_scalar

from itnet.estimators.base import Estimator
from itnet.runtime.surrogate.emulator import MAX_MAGNITUDE
from itnet.runtime.table import Columns
from itnet.training.loop import limit_blas_threads
from itnet.training.surrogate import calibration, design, sensitivity
from itnet.training.surrogate.input_space import InputSpace

MAX_SOBOL_SAMPLES, MAX_POSTERIOR_SAMPLES = 1 << 22, 100_000
MAX_MISFIT = 9.0  # residuals of three standard deviations


class SurrogateAnalysis(Estimator):
    """Each method takes a dict, by input name or index, of the inputs that should not have their default distribution.

    A value is a number (the input is fixed), a pair (low, high), a SciPy distribution, or one or more categories.
    By default an input is uniform over its training range, or log-uniform if its runs were.
    """

    def compute_sobol_indices(
        self, distributions: Mapping[Any, Any] | None = None, *, n_samples: int = 8192, random_state: Any = 0
    ) -> sensitivity.SobolIndices:
        """The fractions of each output's variance that each input causes, for independent inputs.

        It takes about n_samples * (n_inputs + 2) predictions.

        Parameters
        ----------
        distributions : dict, default=None
            From an input's name or index to a number (the input is fixed), a pair (low, high), a SciPy distribution, or
            one or more categories. Other inputs are uniform over their training range, or log-uniform if their runs
            were.
        n_samples : int, default=8192
            The number of quasi-random base samples.
        random_state : int, Generator or None, default=0
            Seeds the random draws.

        Returns
        -------
        SobolIndices
            First-order and total indices, with their intervals.
        """
        check_scalar(n_samples, "n_samples", Integral, min_val=64, max_val=MAX_SOBOL_SAMPLES)
        space, rng = InputSpace(self._model, distributions, "distributions"), np.random.default_rng(random_state)
        return sensitivity.compute_sobol_indices(self._model, space, n_samples, rng, self._n_threads)

    def calibrate_inputs(
        self,
        y_observed: Any,
        noise_std: Any,
        *,
        priors: Mapping[Any, Any] | None = None,
        n_samples: int = 2000,
        random_state: Any = 0,
    ) -> calibration.Calibration:
        """Sample the posterior of the inputs that produced `y_observed`, allowing for the surrogate's own error.

        Parameters
        ----------
        y_observed : array of shape (n_outputs,) or (n_repeats, n_outputs), DataFrame, or Series or dict by name
            NaN marks an output that was not observed. Several rows are repeated measurements at the same inputs.
        noise_std : float, array of shape (n_outputs,), or Series or dict by name
            The standard deviation of each measurement's independent Gaussian noise, in the outputs' units.
        priors : dict, default=None
            From an input's name or index to a number (the input is fixed), a pair (low, high), a SciPy distribution, or
            one or more categories. Other inputs are uniform over their training range, or log-uniform if their runs
            were. Those ranges are widened by 1 / n_runs, since the runs fall that far short of their design's bounds.
        n_samples : int, default=2000
            The number of posterior samples.
        random_state : int, Generator or None, default=0
            Seeds the random draws.

        Returns
        -------
        Calibration
            The samples and their diagnostics.
        """
        check_scalar(n_samples, "n_samples", Integral, min_val=1, max_val=MAX_POSTERIOR_SAMPLES)
        model, rng = self._model, np.random.default_rng(random_state)
        model.get_error_model()
        observation = _read_observation(y_observed, noise_std, model.data_transform.layer.columns)
        space = InputSpace(model, priors, "priors", padding=1 / len(model.validation.runs))
        with limit_blas_threads():
            result = calibration.calibrate_inputs(model, space, observation, n_samples, rng, self._n_threads)
        if not result.converged:
            message = f"the chains did not converge (r_hat up to {result.r_hat.max():.2f}): raise n_samples"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        if result.misfit > MAX_MISFIT:
            message = f"no inputs explain y_observed (misfit {result.misfit:.3g}): check noise_std, priors and units"
            warnings.warn(message, stacklevel=2)
        return result

    def suggest_runs(
        self, n_runs: int, bounds: Mapping[Any, Any] | None = None, *, random_state: Any = 0
    ) -> np.ndarray:
        """Choose the runs that should lower the surrogate's error most.

        Parameters
        ----------
        n_runs : int
            The number of runs, at most 1,000.
        bounds : dict, default=None
            From an input's name or index to a number (the input is fixed), a pair (low, high), a SciPy distribution, or
            one or more categories. Other inputs are uniform over their training range, or log-uniform if their runs
            were.
        random_state : int, Generator or None, default=0
            Seeds the random draws.

        Returns
        -------
        ndarray of shape (n_runs, n_inputs)
            The inputs of each run, the most valuable first.
        """
        check_scalar(n_runs, "n_runs", Integral, min_val=1, max_val=design.MAX_SUGGESTED_RUNS)
        model = self._model
        # Candidates differ with the run count, so that successive batches do not draw on the same ones.
        seed = int(np.random.default_rng(random_state).integers(2**31))
        rng = np.random.default_rng([seed, len(model.validation.runs) if model.validation else 0])
        with limit_blas_threads():
            X = design.suggest_runs(model, InputSpace(model, bounds, "bounds"), n_runs, rng)
        return model.data_transform.input_encoding.decode(X)


def _read_output_values(values: Any, outputs: Columns, parameter: str) -> np.ndarray:
    """Return rows of outputs, with NaN for those that a dict, Series or DataFrame does not name."""
    if hasattr(values, "items") and (outputs.names or isinstance(values, Mapping)):
        by_index = {outputs.get_index(key, parameter): np.asarray(value, float) for key, value in values.items()}
        rows = np.full((max((value.size for value in by_index.values()), default=1), outputs.count), np.nan)
        for index, value in by_index.items():
            rows[:, index] = value
        return rows
    rows = np.asarray(values, float)
    rows = rows.reshape(-1, 1) if outputs.count == 1 and rows.ndim < 2 else np.atleast_2d(rows)
    if rows.shape[1:] != (outputs.count,):
        raise ValueError(f"{parameter} has shape {np.shape(values)}; expected {outputs.count} values, one per output")
    return rows


def _read_observation(y_observed: Any, noise_std: Any, outputs: Columns) -> calibration.Observation:
    rows = _read_output_values(y_observed, outputs, "y_observed")
    counts = np.count_nonzero(~np.isnan(rows), axis=0)
    if not counts.any() or (np.abs(rows) > MAX_MAGNITUDE).any():
        raise ValueError("y_observed must hold at least one value and no infinity; use NaN for an unobserved output")
    is_scalar = not isinstance(noise_std, Mapping) and np.ndim(noise_std) == 0
    std = _read_output_values(np.full(outputs.count, noise_std) if is_scalar else noise_std, outputs, "noise_std")
    if len(std) != 1 or not ((std[0] >= 0) & (std[0] <= MAX_MAGNITUDE))[counts > 0].all():
        raise ValueError("noise_std must give one finite, non-negative value for each observed output")
    means = np.nansum(rows, axis=0) / np.where(counts > 0, counts, np.nan)
    return calibration.Observation(means, np.where(counts > 0, std[0], 0) / np.sqrt(np.maximum(counts, 1)))
