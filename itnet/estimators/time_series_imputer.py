"""An imputer for rows in time order."""

from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils._param_validation import StrOptions

from itnet.estimators.imputer_base import ImputerBase
from itnet.estimators.overlapping import impute_overlapping
from itnet.runtime.modelfile import FilePath
from itnet.runtime.reducer import Reducer
from itnet.runtime.table import Table
from itnet.runtime.temporal.autoregression import MAX_LAG
from itnet.runtime.temporal.imputer import ImputerStream, TemporalImputer
from itnet.runtime.temporal.series import is_windows
from itnet.training.cluster import is_dask_collection
from itnet.training.temporal.fit import fit_temporal_imputer

MAX_LAG_COUNT = 16


class TimeSeriesImputer(OneToOneFeatureMixin, TransformerMixin, ImputerBase):
    """Impute missing values from the other sensors of their row, and from earlier and later rows.

    It stacks a vector autoregression, the row model of `ITNetImputer` and interpolation, with weights learned on hidden
    readings. A rarely sampled column is regressed on the other columns, with their dead times. In a column that was
    empty in training, missing values stay NaN, with a warning.

    Parameters
    ----------
    lags : "auto" or sequence of int, default="auto"
        The lags of the autoregression, in rows. "auto" takes 1 to 3, and adds the strongest period and dead times.
    bounds : "auto", None, dict or (low, high), default="auto"
        Limits on the estimates, in the columns' units. "auto" detects saturation limits in the training data. A dict
        from columns to (low, high) overrides those for its columns, one pair applies to all, and None is unbounded.
    angles : list or dict, default=None
        Columns with a period of 360, or a dict from columns to their periods. They are modelled as cosines and sines.
    n_threads : int, default=None
        The maximum thread count; None is all that the process may use. Results do not depend on it.
    random_state : int, Generator, RandomState or None, default=0
        Seeds the fit. With an int, equal data gives an equal model.
    verbose : int, default=0
        1 shows progress bars.

    Attributes
    ----------
    model_ : itnet.runtime.TemporalImputer
        The frozen model.
    lags_ : ndarray of shape (n_lags,)
        The lags in use, over all groups of sensors.
    replaceability_ : ndarray of shape (n_features,)
        The fraction of each column's variance that the others of its row explain, on held-out time blocks.
    replacement_rmse_ : ndarray of shape (n_features,)
        The RMS error of those estimates, in each column's units.
    bounds_ : ndarray of shape (2, n_features)
        The lower and upper limit of each column's estimates.
    report_ : Report
        Why the fit stopped, its loss per iteration, and its seconds per phase.

    Examples
    --------
    >>> import itnet
    >>> truth = itnet.datasets.simulate_plant(600)
    >>> X = truth.copy()
    >>> X.iloc[300:305] = None  # five rows without any reading
    >>> filled, std = itnet.TimeSeriesImputer().fit(X).impute(X, return_std=True)
    >>> print(((filled - truth).abs().max() < 0.3 * truth.std()).all())
    True
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **ImputerBase._parameter_constraints,
        "lags": [StrOptions({"auto"}), "array-like"],
    }
    model_: TemporalImputer

    def __init__(
        self,
        lags: Any = "auto",
        *,
        bounds: Any = "auto",
        angles: Any = None,
        n_threads: int | None = None,
        random_state: Any = 0,
        verbose: int = 0,
    ) -> None:
        self.lags = lags
        self.bounds = bounds
        self.angles = angles
        self.n_threads = n_threads
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None, *, times: Any = None) -> Self:
        """Fit the model. Rows are not linked across a hole in the times.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_features)
            Rows in time order, with NaN for a missing value. An array of shape (n_windows, n_steps, n_features) holds
            independent windows.
        y : None, default=None
            Ignored; accepted for scikit-learn's pipelines.
        times : array of shape (n_samples,), default=None
            The date, or time as a number, of each row. None takes a data frame's dates if it has them, and otherwise
            evenly spaced rows.

        Returns
        -------
        self
            The fitted estimator.
        """
        with self._start_fit() as session:
            lags, rng = self._parse_lags(), self._create_rng()
            self._set_model(fit_temporal_imputer(X, times, lags, self.angles, self.bounds, session, rng))
        return self

    def transform(self, X: Any, *, times: Any = None) -> Any:
        """Return `X` with missing values imputed. Observed values are returned bit for bit.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_features)
            Rows in time order, with NaN for a missing value. An array of shape (n_windows, n_steps, n_features) holds
            independent windows.
        times : array of shape (n_samples,), default=None
            The date, or time as a number, of each row. None takes a data frame's dates if it has them, and otherwise
            evenly spaced rows.

        Returns
        -------
        ndarray
            The imputed rows, in the shape of `X`.
        """
        if is_dask_collection(X) or is_windows(X):
            return self.impute(X, times=times)
        values = self._validate_values(X)
        if times is None and not isinstance(X, np.ndarray):
            times = Table(X).times
        return self._model.transform(values, self._n_threads, times=times)

    def fit_transform(self, X: Any, y: Any = None, *, times: Any = None) -> Any:
        """Fit on `X`, and return it with missing values imputed.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_features)
            Rows in time order, with NaN for a missing value. An array of shape (n_windows, n_steps, n_features) holds
            independent windows.
        y : None, default=None
            Ignored; accepted for scikit-learn's pipelines.
        times : array of shape (n_samples,), default=None
            The date, or time as a number, of each row. None takes a data frame's dates if it has them, and otherwise
            evenly spaced rows.

        Returns
        -------
        ndarray
            The imputed rows, in the shape of `X`.
        """
        return self.fit(X, times=times).transform(X, times=times)

    def impute(
        self,
        X: Any,
        return_std: bool = False,
        *,
        times: Any = None,
        causal: bool = False,
        out: np.ndarray | None = None,
    ) -> Any:
        """As `transform`, but matching columns by name, and returning a DataFrame for a DataFrame.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_features)
            Rows in time order, with NaN for a missing value. An array of shape (n_windows, n_steps, n_features) holds
            independent windows.
        return_std : bool, default=False
            Also return standard deviations, 0 at readings. The estimate ± 1.96 of them is a 95% interval.
        times : array of shape (n_samples,), default=None
            The date, or time as a number, of each row. None takes a data frame's dates if it has them, and otherwise
            evenly spaced rows.
        causal : bool, default=False
            Use no later row. The result equals that of `stream().push`, row by row.
        out : ndarray of shape (n_samples, n_features), default=None
            Receives the result block by block: a memory map, or `X` itself. It has the dtype of `X`.

        Returns
        -------
        filled : array or data frame of shape (n_samples, n_features)
            `X` with its missing values imputed.
        std : array or data frame of shape (n_samples, n_features)
            Only with `return_std`. In the columns' units.
        """
        if not is_dask_collection(X):
            return self._model.impute(X, return_std, self._n_threads, times=times, causal=causal, out=out)
        if times is not None or out is not None:
            raise ValueError("times and out are not supported for a Dask collection; a DataFrame's dates are its times")
        return impute_overlapping(self._model, X, return_std, causal, self._n_threads)

    def stream(self, resume: FilePath | None = None) -> ImputerStream:
        """Return a stream, whose `push(row)` imputes one row from that row and the earlier ones.

        Parameters
        ----------
        resume : str or path, default=None
            A file that an earlier stream's `save` wrote; None starts with no earlier rows.

        Returns
        -------
        itnet.runtime.ImputerStream
            The stream.
        """
        return self._model.stream(self._n_threads, resume=resume)

    @property
    def lags_(self) -> np.ndarray:
        return np.unique(np.array([*group.models[-1].lags for group in self._model.base_models.groups], np.int64))

    @property
    def _reducer(self) -> Reducer:
        return self._model.base_models.reducer

    def _parse_lags(self) -> np.ndarray | None:
        if isinstance(self.lags, str):
            return None
        lags = np.unique(self.lags)
        if lags.dtype.kind not in "iu" or not (len(lags) <= MAX_LAG_COUNT and lags[0] >= 1 and lags[-1] <= MAX_LAG):
            raise ValueError(f"lags must be 1 to {MAX_LAG_COUNT} integers from 1 to {MAX_LAG}, not {self.lags!r}")
        return lags
