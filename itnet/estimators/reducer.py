"""The methods that ITNet and MaskedPCA share."""

from numbers import Real
from typing import Any, ClassVar

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils._param_validation import Interval, StrOptions

from itnet.estimators.base import create_integer_interval
from itnet.estimators.blockwise import blockwise
from itnet.estimators.imputer_base import ImputerBase
from itnet.runtime.reducer import Reducer
from itnet.training.cluster import is_dask_collection
from itnet.training.network.export import FitResult
from itnet.training.network.options import Options


class ReducerEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ImputerBase):
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **ImputerBase._parameter_constraints,
        "scaling": [StrOptions({"standard", "range"}), None],
        "sensor_weights": ["array-like", dict, None],
        "max_iter": [create_integer_interval(1), None],
        "tol": [Interval(Real, 0, None, closed="left")],
        "callback": [callable, None],
    }
    model_: Reducer

    @blockwise
    def transform(self, X: Any) -> Any:
        """Return each row's least-squares latent variables; NaN if it has fewer observed values than components.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_features)
            Rows in the columns' own units, with NaN for a missing value.

        Returns
        -------
        ndarray of shape (n_samples, n_components)
            The latent variables.
        """
        return self._model.transform(self._validate_values(X), self._n_threads)

    @blockwise
    def inverse_transform(self, X: Any) -> Any:
        """Return the feature values at the latent variables `X`.

        Parameters
        ----------
        X : array of shape (n_samples, n_components)
            Latent variables.

        Returns
        -------
        array of shape (n_samples, n_features)
            Points on the manifold, in the columns' units.
        """
        return self._model.inverse_transform(X, self._n_threads)

    @blockwise
    def reconstruct(self, X: Any, *, out: np.ndarray | None = None) -> Any:
        """Return each row's nearest point on the manifold, which denoises it.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_features)
            Rows in the columns' own units, with NaN for a missing value.
        out : ndarray of shape (n_samples, n_features), default=None
            Receives the result block by block: a memory map, or `X` itself. It has the dtype of `X`.

        Returns
        -------
        array or data frame of shape (n_samples, n_features)
            The model's value of every cell, missing or not, in the columns' units.
        """
        return self._model.reconstruct(X, self._n_threads, out=out)

    def jacobian(self, Z: Any) -> np.ndarray:
        """Return the derivatives of the features at `Z`.

        Parameters
        ----------
        Z : array of shape (n_samples, n_components)
            Latent variables.

        Returns
        -------
        ndarray of shape (n_samples, n_features, n_components)
            In each column's units per unit of a latent variable.
        """
        return self._model.jacobian(Z, self._n_threads)

    @blockwise
    def impute(
        self, X: Any, method: str = "conditional", return_std: bool = False, *, out: np.ndarray | None = None
    ) -> Any:
        """Return `X` with missing values imputed. Observed values are unchanged, and a row with none stays NaN.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_features)
            Rows in the columns' own units, with NaN for a missing value.
        method : {"conditional", "projection"}, default="conditional"
            "conditional" is the most accurate: the noise model's estimate, within the bounds and robust to outliers.
            "projection" is the paper's masked least squares.
        return_std : bool, default=False
            Also return each estimate's standard deviation, and zero for each observed value. About 95% of true
            values lie within 1.96 standard deviations.
        out : ndarray of shape (n_samples, n_features), default=None
            Receives the result, block by block: a memory map, or `X` itself. It has the shape and dtype of `X`.

        Returns
        -------
        filled : array or data frame of shape (n_samples, n_features)
            `X` with its missing values imputed.
        std : array or data frame of shape (n_samples, n_features)
            Only with `return_std`. In the columns' units.
        """
        return self._model.impute(X, method, return_std, self._n_threads, out=out)

    def score(self, X: Any, y: Any = None) -> float:
        """Return the negative RMS error, in scaled units, on values that are masked in turn. Higher is better.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_features)
            Rows in the columns' own units, with NaN for a missing value.
        y : None, default=None
            Ignored; accepted for scikit-learn's pipelines.

        Returns
        -------
        float
            At most 0; in standard deviations with the default `scaling`.
        """
        return self._model.score(self._validate_values(X), self._n_threads)

    def _store_result(self, fitted: FitResult, X: Any) -> None:
        self._set_model(fitted.reducer)
        self.embedding_ = self.transform(X) if fitted.embedding is None else fitted.embedding

    def __getstate__(self) -> dict[str, Any]:
        """Omit a Dask `embedding_`, whose task graph contains the training data."""
        return {name: value for name, value in super().__getstate__().items() if not is_dask_collection(value)}

    def _build_options(self) -> Options:
        return Options(**{name: getattr(self, name) for name in Options.__dataclass_fields__ if hasattr(self, name)})

    def _set_model(self, model: Reducer) -> None:
        super()._set_model(model)
        self.n_components_ = self._n_features_out = model.net.n_inputs
        self.explained_variance_ratio_ = model.explained_variance_ratio
