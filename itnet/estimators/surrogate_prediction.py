"""The methods of Surrogate that evaluate a fitted model."""

from typing import Any

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score

from itnet.estimators.base import Estimator
from itnet.estimators.blockwise import blockwise
from itnet.runtime.surrogate.emulator import Errors, convert_to_2d
from itnet.runtime.surrogate.inputs import Categories, replace_categories
from itnet.runtime.table import Table
from itnet.training.loop import limit_blas_threads


class SurrogatePrediction(MultiOutputMixin, RegressorMixin, Estimator):
    """Each method delegates to `model_`, an Emulator."""

    @blockwise
    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predict the simulator's outputs.

        They are float32 if both `X` and the training `y` are. Float64 `X` is computed in float64, so finite differences
        are valid.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_inputs)
            The inputs of each run, in their own units, without missing values.
        return_std : bool, default=False
            Also return the standard deviation of each prediction's error.

        Returns
        -------
        outputs : ndarray of shape (n_samples, n_outputs) or (n_samples,)
            In the units and shape of the training `y`.
        std : ndarray
            Only with `return_std`. In the same units and shape.
        """
        model = self._model
        values = self._validate_inputs(X, model.categories)
        outputs = model.predict_table(Table(values), self._n_threads)
        if not return_std:
            return outputs[:, 0] if model.is_1d_output else outputs
        with limit_blas_threads():
            std = model.compute_std(values, outputs, self._n_threads)
        return (outputs[:, 0], std[:, 0]) if model.is_1d_output else (outputs, std)

    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0) -> np.ndarray:
        """Draw plausible outputs, with errors that are correlated across outputs and rows.

        Parameters
        ----------
        X : array or data frame of shape (n_rows, n_inputs)
            The inputs of each run, in their own units, without missing values. At most 2,000 rows.
        n_samples : int, default=1
            The number of draws.
        random_state : int, Generator or None, default=0
            Seeds the random draws.

        Returns
        -------
        ndarray of shape (n_rows, n_outputs, n_samples)
            Without the outputs' axis if `y` was one-dimensional.
        """
        return self._model.sample_y(X, n_samples, random_state, self._n_threads)

    def _validate_inputs(self, X: Any, categories: Categories) -> np.ndarray:
        is_categorical = any(categories)
        return self._validate_values(
            replace_categories(X, categories, self.model_.columns.names) if is_categorical else X
        )

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² averaged over the outputs, ignoring missing values.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_inputs)
            The inputs of each run, in their own units, without missing values.
        y : array or data frame of shape (n_samples, n_outputs) or (n_samples,)
            The simulator's outputs, with NaN for a missing value.
        sample_weight : array of shape (n_samples,), default=None
            A non-negative weight on each row's squared error.

        Returns
        -------
        float
            1 for exact predictions, and 0 for those no better than the mean.
        """
        predicted = convert_to_2d(np.asarray(self.predict(X)))
        expected = self.model_.data_transform.layer.columns.read(convert_to_2d(y)).values
        is_observed = ~np.isnan(expected)
        if expected.shape != predicted.shape or is_observed.all():
            return r2_score(expected, predicted, sample_weight=sample_weight)
        weights = np.ones(len(expected)) if sample_weight is None else np.asarray(sample_weight)
        scores = [
            r2_score(expected[rows, column], predicted[rows, column], sample_weight=weights[rows])
            for column, rows in enumerate(is_observed.T)
            if rows.sum() > 1
        ]
        return float(np.mean(scores))

    def jacobian(self, X: Any) -> np.ndarray:
        """Return the derivatives of `predict`.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_inputs)
            The inputs of each run, in their own units, without missing values.

        Returns
        -------
        ndarray of shape (n_samples, n_outputs, n_inputs)
            In output units per input unit; without the outputs' axis if `y` was one-dimensional.
        """
        return self._model.jacobian(X, self._n_threads)

    def errors(self, X: Any, y: Any) -> Errors:
        """Root-mean-square `data` error, its `truncation` and `network` parts, and the `target` error.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_inputs)
            The inputs of each run, in their own units, without missing values.
        y : array or data frame of shape (n_samples, n_outputs) or (n_samples,)
            The simulator's outputs, with NaN for a missing value.

        Returns
        -------
        Errors
            The four errors.
        """
        return self._model.errors(X, y, self._n_threads)

    @blockwise
    def outside_range(self, X: Any, margin: float = 0.0) -> Any:
        """For each cell of X, whether it lies beyond the training range by more than `margin` of that range.

        A row within every range is marked whole if no run is near it, or if the nearest run failed.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_inputs)
            The inputs of each run, in their own units, without missing values.
        margin : float, default=0.0
            The tolerance, as a fraction of each input's training range.

        Returns
        -------
        boolean array or data frame of shape (n_samples, n_inputs)
            True where a prediction would be an extrapolation.
        """
        return self._model.outside_range(X, margin)
