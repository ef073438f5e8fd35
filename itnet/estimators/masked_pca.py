"""The paper's linear model as a scikit-learn transformer."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np

from itnet.estimators.base import create_integer_interval
from itnet.estimators.reducer import ReducerEstimator
from itnet.training.imputation.noise_model import REDUCER_BUDGET
from itnet.training.imputation.pipeline import FitPipeline
from itnet.training.loop import Progress
from itnet.training.network.linear import fit_linear

MAX_COMPONENTS = 256


class MaskedPCA(ReducerEstimator):
    """PCA that learns from rows with missing values, and replaces missing sensors (Eqs. 4-5 and 16-18).

    It has the methods of `ITNet`. Complete data gets the exact PCA; incomplete data gets alternating least squares.

    Parameters
    ----------
    n_components : int, default=None
        The number of components. None is 3, or fewer if the data allows no more.
    max_iter : int, default=None
        The maximum number of iterations of alternating least squares; None chooses it.
    tol : float, default=1e-05
        Stop when the loss changes by less than this fraction.
    scaling : {"standard", "range", None}, default="standard"
        What each column's errors are divided by: its standard deviation, its range, or nothing.
    sensor_weights : array of shape (n_features,) or dict, default=None
        Positive weights on each column's squared error.
    bounds : "auto", None, dict or (low, high), default="auto"
        Limits on the estimates, in the columns' units. "auto" detects saturation limits in the training data. A dict
        from columns to (low, high) overrides those for its columns, one pair applies to all, and None is unbounded.
    angles : list or dict, default=None
        Columns with a period of 360, or a dict from columns to their periods. They are modelled as cosines and sines.
    callback : callable, default=None
        Receives a `Progress` (iteration, loss, phase) after each iteration, and returns True to stop.
    n_threads : int, default=None
        The maximum thread count; None is all that the process may use. Results do not depend on it.
    random_state : int, Generator, RandomState or None, default=0
        Seeds the noise model alone: the components do not depend on it.
    verbose : int, default=0
        1 shows progress bars.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        Orthonormal axes, in scaled units. An angle's column is for its cosine, and the sines follow the last column.
    model_ : itnet.runtime.Reducer
        The frozen model.
    n_components_ : int
        The number of latent variables.
    explained_variance_ratio_ : ndarray of shape (n_components,)
        The fraction of the scaled variance that each component explains.
    replaceability_ : ndarray of shape (n_features,)
        The fraction of each column's variance that the others of its row explain, on held-out time blocks.
    replacement_rmse_ : ndarray of shape (n_features,)
        The RMS error of those estimates, in each column's units.
    bounds_ : ndarray of shape (2, n_features)
        The lower and upper limit of each column's estimates.
    report_ : Report
        Why the fit stopped, its loss per iteration, and its seconds per phase.
    embedding_ : ndarray of shape (n_samples, n_components)
        The latent variables of the training rows. It is not saved in the model file.

    Examples
    --------
    >>> import numpy as np
    >>> from itnet import MaskedPCA
    >>> X = np.outer(np.arange(20.0), [1, 2, 3])
    >>> X[5, 2] = np.nan
    >>> pca = MaskedPCA(n_components=1).fit(X)
    >>> pca.reconstruct(X)[5].round(1)
    array([ 5., 10., 15.])
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **ReducerEstimator._parameter_constraints,
        "n_components": [create_integer_interval(1, MAX_COMPONENTS), None],
    }

    def __init__(
        self,
        n_components: int | None = None,
        *,
        max_iter: int | None = None,
        tol: float = 1e-5,
        scaling: str | None = "standard",
        sensor_weights: Any = None,
        bounds: Any = "auto",
        angles: Any = None,
        callback: Callable[[Progress], Any] | None = None,
        n_threads: int | None = None,
        random_state: Any = 0,
        verbose: int = 0,
    ) -> None:
        self.n_components = n_components
        self.max_iter = max_iter
        self.tol = tol
        self.scaling = scaling
        self.sensor_weights = sensor_weights
        self.bounds = bounds
        self.angles = angles
        self.callback = callback
        self.n_threads = n_threads
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the components.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_features)
            The training rows, with NaN for a missing value. A memory map or a Dask collection works too.
        y : None, default=None
            Ignored; accepted for scikit-learn's pipelines.
        sample_weight : array of shape (n_samples,), default=None
            A non-negative weight on each row's squared error.

        Returns
        -------
        self
            The fitted estimator.
        """
        with self._start_fit() as session:
            task = FitPipeline(X, self._build_options(), self.angles, self.bounds)
            fitted = fit_linear(task.X, task.options, session, sample_weight)
            fitted = task.complete_model(fitted, REDUCER_BUDGET, session, self._create_rng())
            self._store_result(fitted, X)
        return self

    @property
    def components_(self) -> np.ndarray:
        return self._model.net.split_weights()[1][:, :-1].T
