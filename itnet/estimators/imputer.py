"""A replacement for scikit-learn's imputers."""

from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils._param_validation import StrOptions

from itnet.estimators.base import create_integer_interval
from itnet.estimators.blockwise import blockwise
from itnet.estimators.imputer_base import ImputerBase
from itnet.runtime.imputer import Imputer
from itnet.runtime.reducer import Reducer
from itnet.training.imputation.fit import fit_imputer
from itnet.training.network.options import MAX_COMPONENTS, MAX_HIDDEN


class ITNetImputer(OneToOneFeatureMixin, TransformerMixin, ImputerBase):
    """Impute missing values, in a pipeline or alone. Like `ITNet.impute`, with larger mixtures and no required options.

    Every column is kept. A row with no observed values gets typical values. In a column that was empty in training,
    missing values and their standard deviations stay NaN. Both cases warn.

    Parameters
    ----------
    n_components : int or "auto", default="auto"
        The number of latent variables of the network. With both sizes "auto", they are selected by search on low-noise,
        low-rank data, and otherwise kept small, because the mixtures are then more accurate.
    n_hidden : int or "auto", default="auto"
        The number of hidden units of the network.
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
    model_ : itnet.runtime.Imputer
        The frozen model.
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
    >>> import numpy as np
    >>> from itnet import ITNetImputer
    >>> rng = np.random.default_rng(0)
    >>> X = rng.uniform(0, 10, (200, 1)) * [1, 2, 3] + rng.normal(0, 0.05, (200, 3))
    >>> ITNetImputer().fit(X).transform([[4, np.nan, 12]]).round()
    array([[ 4.,  8., 12.]])
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **ImputerBase._parameter_constraints,
        "n_components": [create_integer_interval(1, MAX_COMPONENTS), StrOptions({"auto"})],
        "n_hidden": [create_integer_interval(0, MAX_HIDDEN), StrOptions({"auto"})],
    }
    model_: Imputer

    def __init__(
        self,
        n_components: int | str = "auto",
        n_hidden: int | str = "auto",
        *,
        bounds: Any = "auto",
        angles: Any = None,
        n_threads: int | None = None,
        random_state: Any = 0,
        verbose: int = 0,
    ) -> None:
        self.n_components = n_components
        self.n_hidden = n_hidden
        self.bounds = bounds
        self.angles = angles
        self.n_threads = n_threads
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the model. Give the rows in time order if they have one, since it validates on blocks of adjacent rows.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_features)
            The training rows, with NaN for a missing value. A memory map or a Dask collection works too.
        y : None, default=None
            Ignored; accepted for scikit-learn's pipelines.

        Returns
        -------
        self
            The fitted estimator.
        """
        with self._start_fit() as session:
            sizes = self.n_components, self.n_hidden
            self._set_model(fit_imputer(X, *sizes, self.angles, self.bounds, session, self._create_rng()))
        return self

    @blockwise
    def transform(self, X: Any) -> Any:
        """Return `X` with missing values imputed. Observed values are returned bit for bit.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_features)
            Rows in the columns' own units, with NaN for a missing value.

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            The imputed rows.
        """
        return self._model.transform(self._validate_values(X), self._n_threads)

    @blockwise
    def impute(self, X: Any, return_std: bool = False, *, out: np.ndarray | None = None) -> Any:
        """As `transform`, but matching columns by name, and returning a data frame for one.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_features)
            Rows in the columns' own units, with NaN for a missing value.
        return_std : bool, default=False
            Also return each estimate's standard deviation, which is 0 for an observed value. About 95% of true values
            lie within 1.96 of them.
        out : ndarray of shape (n_samples, n_features), default=None
            Receives the result block by block: a memory map, or `X` itself. It has the dtype of `X`.

        Returns
        -------
        filled : array or data frame of shape (n_samples, n_features)
            `X` with its missing values imputed.
        std : array or data frame of shape (n_samples, n_features)
            Only with `return_std`. In the columns' units.
        """
        return self._model.impute(X, return_std, self._n_threads, out=out)

    @property
    def _reducer(self) -> Reducer:
        return self._model.reducer
