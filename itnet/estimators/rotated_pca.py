"""RotatedPCA: the output preprocessing of the output-rotation paper, as a transformer."""

from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils._param_validation import Interval, StrOptions

from itnet.estimators.base import Estimator, create_integer_interval
from itnet.estimators.blockwise import blockwise
from itnet.runtime.surrogate.emulator import MAX_MAGNITUDE, convert_to_2d
from itnet.runtime.surrogate.output_layer import OutputLayer
from itnet.runtime.table import Table, iter_row_blocks
from itnet.training.surrogate.options import check_pca_size, check_value_count
from itnet.training.surrogate.output_pca import fit_output_layer, sample_rows, scale_to_range
from itnet.training.surrogate.tolerance import Sensitivity, compute_sensitivity


class RotatedPCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """Turn outputs into targets for a regressor: centre, PCA, rotate, and scale each target into (0, 1).

    Parameters
    ----------
    n_components : int, "auto" or None, default=None
        None keeps all, or as many as a given rotation has rows.
        "auto" keeps nearly all the variance, with at most 128.
    rotation : "random", "optimized", None or an orthonormal matrix, default="random"
        "optimized" minimises `tolerance_to_error` by an evolutionary search.
    margin : float, default=0.1
        The training targets span margin to 1 - margin.
    n_threads : int, default=None
        Unused; accepted for a common interface. NumPy controls the threads.
    random_state : int, Generator, RandomState or None, default=0
        Seeds the fit. With an int, equal data gives an equal model.
    verbose : int, default=0
        Unused.

    Attributes
    ----------
    output_matrix_ : ndarray of shape (n_outputs, n_components)
        M_L of Eq. 4: ``inverse_transform(T)`` is ``T @ output_matrix_.T + output_bias_``.
    output_bias_ : ndarray of shape (n_outputs,)
        b_L.
    components_ : ndarray of shape (n_components, n_outputs)
        The principal components, P.
    rotation_ : ndarray of shape (n_components, n_components)
        The rotation, O.
    scale_ : ndarray of shape (n_components,)
        The diagonal of the scaling, S.
    mean_ : ndarray of shape (n_outputs,)
        The mean of the outputs.
    explained_variance_ : ndarray of shape (n_components,)
        The variance along each principal component, in squared output units.
    n_components_ : int
        The number of targets.
    model_ : itnet.runtime.OutputLayer
        The frozen model.

    Examples
    --------
    >>> import itnet
    >>> Y = itnet.datasets.air_heater(100)
    >>> targets = itnet.RotatedPCA(n_components=5).fit_transform(Y)
    >>> print(targets.shape, targets.min().round(2), targets.max().round(2))
    (100, 5) 0.1 0.9
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **Estimator._parameter_constraints,
        "n_components": [None, StrOptions({"auto"}), create_integer_interval(1)],
        "rotation": [None, StrOptions({"random", "optimized"}), "array-like"],
        "margin": [Interval(Real, 0, 0.5, closed="left")],
    }
    model_: OutputLayer

    def __init__(
        self,
        n_components: int | str | None = None,
        *,
        rotation: Any = "random",
        margin: float = 0.1,
        n_threads: int | None = None,
        random_state: Any = 0,
        verbose: int = 0,
    ) -> None:
        self.n_components = n_components
        self.rotation = rotation
        self.margin = margin
        self.n_threads = n_threads
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the components, the rotation and the scaling.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_outputs)
            Rows of outputs, with NaN for a missing value.
        y : None, default=None
            Ignored; accepted for scikit-learn's pipelines.

        Returns
        -------
        self
            The fitted estimator.
        """
        with self._start_fit():
            check_value_count(getattr(X, "shape", ()))
            table, rng = Table(X), self._create_rng()
            check_pca_size(*table.values.shape)
            table.check_magnitude(MAX_MAGNITUDE)
            columns, sample = table.columns, sample_rows(table.values, rng)
            layer = fit_output_layer(sample, columns, self.n_components, self.rotation, self.margin, rng)
            if len(sample) < len(table.values):
                blocks = (layer.transform(table.values[block]) for block in iter_row_blocks(*table.values.shape))
                extremes = [(np.fmin.reduce(targets), np.fmax.reduce(targets)) for targets in blocks]
                layer = scale_to_range(layer, np.concatenate(extremes), self.margin)
            self._set_model(layer)
        return self

    @blockwise
    def transform(self, X: Any) -> np.ndarray:
        """The targets (Eq. 5). An incomplete row gets its posterior mean.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_outputs)
            Rows of outputs, with NaN for a missing value.

        Returns
        -------
        ndarray of shape (n_samples, n_components)
            The targets.
        """
        return self._model.transform(self._validate_values(X))

    @blockwise
    def inverse_transform(self, X: Any) -> np.ndarray:
        """The outputs for the given targets (Eq. 1).

        Parameters
        ----------
        X : array of shape (n_samples, n_components)
            The targets.

        Returns
        -------
        ndarray of shape (n_samples, n_outputs)
            The outputs, in their own units.
        """
        return self._model.inverse_transform(Table(X).values)

    def _set_model(self, model: OutputLayer) -> None:
        super()._set_model(model)
        self.output_matrix_, self.output_bias_ = model.matrix, model.bias
        self.components_, self.rotation_, self.scale_ = model.components, model.rotation, model.inverse_scale
        self.mean_, self.explained_variance_ = model.mean, model.variance
        self.n_components_ = self._n_features_out = len(model.inverse_scale)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


def rotation_sensitivity(
    Y: Any, n_components: int | str | None = "auto", *, margin: float = 0.1, random_state: Any = 0
) -> Sensitivity:
    """Tell whether rotating the principal components of Y changes their tolerance to error.

    Parameters
    ----------
    Y : array of shape (n_samples, n_outputs)
        The outputs, without missing values.
    n_components : int, "auto" or None, default="auto"
        The number of principal components, as in `RotatedPCA`.
    margin : float, default=0.1
        The targets span margin to 1 - margin.
    random_state : int, Generator or None, default=0
        Seeds the random draws.

    Returns
    -------
    Sensitivity
        `sensitive` is True if the best rotation tried is a tenth better than the worst. `unrotated`, `random` and
        `optimized` are the tolerances, without the error of truncation.
    """
    pca = RotatedPCA(n_components, rotation=None, margin=margin, random_state=random_state)
    rng = pca._create_rng()
    targets = np.asarray(pca.fit_transform(sample_rows(Table(convert_to_2d(Y)).values, rng)))
    return compute_sensitivity(targets[~np.isnan(targets[:, 0])] / pca.scale_, margin, rng)
