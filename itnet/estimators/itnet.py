"""The input-training net as a scikit-learn transformer."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils._param_validation import Interval, StrOptions

from itnet.estimators.base import create_integer_interval
from itnet.estimators.reducer import ReducerEstimator
from itnet.runtime.reducer import Reducer
from itnet.runtime.table import Table
from itnet.training.imputation.noise_model import REDUCER_BUDGET
from itnet.training.imputation.pipeline import FitPipeline
from itnet.training.incremental import update_reducer
from itnet.training.loop import Progress
from itnet.training.network.fit import fit_reducer
from itnet.training.network.model_selection import COMPONENT_GRID
from itnet.training.network.options import MAX_COMPONENTS, MAX_HIDDEN, Options

AUTO = StrOptions({"auto"})


class ITNet(ReducerEstimator):
    """Nonlinear PCA by a net whose inputs are trained along with its weights.

    NaN, pandas' NA and masked entries are missing values, in training and in inference.

    Parameters
    ----------
    n_components : int or "auto", default="auto"
        Number of latent variables. "auto" selects it on masked values of held-out rows.
    n_hidden : int or "auto", default="auto"
        Number of sigmoid hidden units; 0 is the linear net.
    circular_components : list of int, default=None
        Indices of the latent variables that are angles, in radians from -pi to pi: a daily cycle, a batch phase or
        a shaft angle. The manifold closes along each, with no seam.
    solver : {"auto", "lm", "lbfgs", "rprop", "gradient"}, default="auto"
        "auto" is Levenberg-Marquardt on a growing subsample and then, unless that fits them to within `tol`,
        on all rows. Other solvers use all rows from the initialization; "gradient" is the paper's steepest descent.
    max_iter : int, default=None
        Maximum number of iterations over all rows: by default 200 of Levenberg-Marquardt, or 5000 of the others.
    tol : float, default=0.005
        Stop when the loss changes by less than this fraction in one iteration of "auto", 2 of "lm", or 50 of the
        others. With 0, exactly `max_iter` iterations run.
    learning_rate : float or "auto", default="auto"
        For "gradient", in units where about 1 is stable. "auto" adapts it.
    init : {"auto", "pca", "graph", "random"} or array of shape (n_samples, n_components), default="auto"
        Initial latent variables. "auto" also tries the neighbour graph if the PCA projection overlaps itself.
    n_init : int, default=1
        Number of initializations, compared on a subsample.
    warm_start : bool, default=False
        Begin from the fitted model, keeping its sizes and node types.
    regularization : float, default=1.0
        A multiplier for the priors on latent variables and weights, which scale with the noise. 0 is Eq. 10.
    robust : bool, default=True
        Mask outliers, treating them as missing values.
    scaling : {"standard", "range", None}, default="standard"
        The per-sensor scale by which errors are divided.
    sensor_weights : array of shape (n_features,) or dict, default=None
        Positive weights on each sensor's squared error.
    bounds : "auto", None, dict or (low, high), default="auto"
        Limits for `impute`. "auto" detects saturation limits in the training data. A dict from columns to
        (low, high) overrides those for its columns, and one pair applies to all; None is unbounded.
    angles : list or dict, default=None
        Columns with period 360, or a dict from columns to periods. The network models their cosines and sines.
    input_activation : {"linear", "sigmoid"}, default="linear"
        The function that is applied to the latent variables. "sigmoid" is a variant from the paper.
    output_activation : {"linear", "sigmoid"}, default="linear"
        The function of the output units. "sigmoid" is a variant from the paper.
    checkpoint : str or path, default=None
        A file to save the training to every 30 seconds. A fit that finds the file resumes from it, and one that
        finishes removes it.
    callback : callable, default=None
        Receives a `Progress` (iteration, loss, phase) after each iteration, and returns True to stop.
    n_threads : int, default=None
        By default, all that the process may use. Results do not depend on it.
    random_state : int, Generator, RandomState or None, default=0
        Seeds the fit. With an int, equal data gives an equal model.
    verbose : int, default=0
        Show progress bars.

    Attributes
    ----------
    model_ : itnet.runtime.Reducer
        The frozen model.
    n_components_ : int
        The number of latent variables.
    n_hidden_ : int
        The number of hidden units.
    n_samples_seen_ : int
        Number of rows given to `fit` and `partial_fit`; 0 for a file that does not record it.
    explained_variance_ratio_ : ndarray of shape (n_components,)
        The fraction of the scaled variance that each component explains.
    replaceability_ : ndarray of shape (n_features,)
        The fraction of each column's variance that the others of its row explain, on held-out time blocks.
    replacement_rmse_ : ndarray of shape (n_features,)
        The RMS error of those estimates, in each column's units.
    bounds_ : ndarray of shape (2, n_features)
        The lower and upper limit of each column's estimates.
    report_ : Report
        Why the fit stopped, the loss per iteration, seconds per phase, threads and instruction set.
    embedding_ : ndarray of shape (n_samples, n_components)
        The trained latent variables. This, `wild_cells_` and `size_curve_` are not saved in the model file.
    wild_cells_ : ndarray of shape (n_outliers, 2)
        The row and column index of each masked outlier.
    size_curve_ : ndarray of shape (n_candidates, 3)
        The components, hidden units and held-out error of each candidate size.

    Examples
    --------
    >>> import itnet
    >>> X = itnet.datasets.air_heater(500)  # 44 sensors, driven by 3 operating variables
    >>> net = itnet.ITNet(n_components=3, n_hidden=11).fit(X)
    >>> net.transform(X).shape
    (500, 3)
    >>> print(f"{net.explained_variance_ratio_.sum():.0%}")
    100%
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **ReducerEstimator._parameter_constraints,
        "n_components": [create_integer_interval(1, MAX_COMPONENTS), AUTO],
        "n_hidden": [create_integer_interval(0, MAX_HIDDEN), AUTO],
        "circular_components": ["array-like", None],
        "solver": [StrOptions({"auto", "lm", "lbfgs", "rprop", "gradient"})],
        "learning_rate": [Interval(Real, 0, None, closed="neither"), AUTO],
        "init": [StrOptions({"auto", "pca", "graph", "random"}), "array-like"],
        "n_init": [create_integer_interval(1)],
        "warm_start": ["boolean"],
        "regularization": [Interval(Real, 0, None, closed="left")],
        "robust": ["boolean"],
        "checkpoint": [str, os.PathLike, None],
        "input_activation": [StrOptions({"linear", "sigmoid"})],
        "output_activation": [StrOptions({"linear", "sigmoid"})],
    }

    def __init__(
        self,
        n_components: int | str = "auto",
        n_hidden: int | str = "auto",
        *,
        circular_components: Sequence[int] | None = None,
        solver: str = "auto",
        max_iter: int | None = None,
        tol: float = Options.tol,
        learning_rate: float | str = "auto",
        init: Any = "auto",
        n_init: int = 1,
        warm_start: bool = False,
        regularization: float = 1.0,
        robust: bool = True,
        scaling: str | None = "standard",
        sensor_weights: Any = None,
        bounds: Any = "auto",
        angles: Any = None,
        input_activation: str = "linear",
        output_activation: str = "linear",
        checkpoint: str | os.PathLike[str] | None = None,
        callback: Callable[[Progress], Any] | None = None,
        n_threads: int | None = None,
        random_state: Any = 0,
        verbose: int = 0,
    ) -> None:
        self.n_components = n_components
        self.n_hidden = n_hidden
        self.circular_components = circular_components
        self.solver = solver
        self.max_iter = max_iter
        self.tol = tol
        self.learning_rate = learning_rate
        self.init = init
        self.n_init = n_init
        self.warm_start = warm_start
        self.regularization = regularization
        self.robust = robust
        self.scaling = scaling
        self.sensor_weights = sensor_weights
        self.bounds = bounds
        self.angles = angles
        self.input_activation = input_activation
        self.output_activation = output_activation
        self.checkpoint = checkpoint
        self.callback = callback
        self.n_threads = n_threads
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Train the weights and each row's latent variables.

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
            previous = self.model_ if self.warm_start and self.__sklearn_is_fitted__() else None
            rng, task = self._create_rng(), FitPipeline(X, self._build_options(), self.angles, self.bounds, previous)
            fitted = fit_reducer(task.X, task.options, session, rng, sample_weight, task.previous)
            fitted = task.complete_model(fitted, REDUCER_BUDGET, session, rng)
            self._store_result(fitted, X)
            if self.n_components == "auto" and self.n_components_ == COMPONENT_GRID[-1]:
                warnings.warn(
                    f"n_components='auto' stops at {COMPONENT_GRID[-1]}; the data may need more", stacklevel=2
                )
            self.wild_cells_, self.size_curve_ = fitted.outlier_cells, fitted.size_curve
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn from new rows without the earlier ones, and without forgetting them. The first call is `fit`.

        The components keep their meaning, so they are no longer centred or uncorrelated. With `n_hidden="auto"`,
        hidden units are added if the new rows need them. `embedding_` and `wild_cells_` describe the new rows.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_features)
            The new rows, in the columns' own units, with NaN for a missing value.
        y : None, default=None
            Ignored; accepted for scikit-learn's pipelines.
        sample_weight : array of shape (n_samples,), default=None
            Relative weights among the new rows.

        Returns
        -------
        self
            The fitted estimator.
        """
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y, sample_weight)
        with self._start_fit() as session:
            values, rng = self._validate_values(X), self._create_rng()
            if np.isinf(values).any():
                Table(X).check_magnitude()
            fitted = update_reducer(
                self.model_, values, sample_weight, self._build_options(), self.bounds, session, rng
            )
            self._store_result(fitted, X)
            self.wild_cells_ = fitted.outlier_cells
        return self

    def _build_options(self) -> Options:
        indices = [] if self.circular_components is None else list(self.circular_components)
        if not all(isinstance(i, Integral) and not isinstance(i, bool) and 0 <= i < MAX_COMPONENTS for i in indices):
            raise ValueError(f"circular_components must list component indices from 0, not {indices}")
        if indices and self.input_activation == "sigmoid":
            raise ValueError("circular_components requires input_activation='linear'")
        return dataclasses.replace(super()._build_options(), circular_components=tuple(sorted(set(map(int, indices)))))

    def _set_model(self, model: Reducer) -> None:
        super()._set_model(model)
        self.n_hidden_, self.n_samples_seen_ = model.net.n_hidden, model.n_samples_seen
