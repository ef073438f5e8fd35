"""The base class of all estimators: input handling, threads, and the model file."""

import dataclasses
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils._param_validation import Interval, Options
from sklearn.utils.validation import validate_data

import itnet
from itnet.runtime import modelfile
from itnet.runtime.frames import is_columnar_frame
from itnet.runtime.table import Columns, Table
from itnet.training.loop import Report, Session

MAX_THREADS = 1024


def create_integer_interval(minimum: int, maximum: int | None = None) -> Interval:
    return Interval(Integral, minimum, maximum, closed="left" if maximum is None else "both")


class Estimator(BaseEstimator):
    """Subclasses have `n_threads`, `random_state` and `verbose`, and keep a frozen model with `columns` as `model_`."""

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "n_threads": [create_integer_interval(1, MAX_THREADS), Options(Integral, {-1}), None],
        "random_state": ["random_state", np.random.Generator],
        "verbose": ["verbose"],
    }
    n_threads: int | None
    random_state: Any
    verbose: int
    model_: Any

    def save(self, path: modelfile.FilePath) -> None:
        """Write the fitted model to one file, which `itnet.load` and `itnet.runtime.load` open.

        Parameters
        ----------
        path : str or path
            The file to write atomically, by convention ending in ``.itnet``.
        """
        params = {name: _serialize_parameter(value) for name, value in self.get_params(deep=False).items()}
        if not isinstance(params.get("init", ""), str):  # an init array has one row per training row, so it is data
            params["init"] = "auto"
        report = dataclasses.asdict(self.report_) if hasattr(self, "report_") else None
        model = self._get_saved_model()
        modelfile.write_model(path, model, estimator=type(self).__name__, params=params, report=report)

    def export_c(self, path: modelfile.FilePath, prefix: str = "model") -> None:
        """Write a fitted `Surrogate`, `ITNet` or `MaskedPCA` as C99 that needs only the math library.

        Parameters
        ----------
        path : str or path
            The source file, ending in ``.c``. Its header is written beside it, ending in ``.h``.
        prefix : str, default="model"
            The start of every public C name, as in ``model_predict``.
        """
        self._model.export_c(path, prefix)

    def export_onnx(self, path: modelfile.FilePath) -> None:
        """Write a fitted `Surrogate`, `ITNet` or `MaskedPCA` as an ONNX graph in float64. Needs the ``onnx`` extra.

        Parameters
        ----------
        path : str or path
            The file to write.
        """
        self._model.export_onnx(path)

    @property
    def _model(self) -> Any:
        if "model_" not in self.__dict__:
            raise NotFittedError(f"This {type(self).__name__} instance is not fitted yet: call fit first.")
        return self.model_

    @property
    def _n_threads(self) -> int:
        """The thread count to pass to kernels, where 0 means all allowed threads."""
        return max(self.n_threads or 0, 0)

    @property
    def n_iter_(self) -> int:
        return self.report_.n_iter

    def _get_saved_model(self) -> Any:
        return self._model

    def _create_rng(self) -> np.random.Generator:
        seed = self.random_state
        return np.random.default_rng(seed.randint(2**31) if isinstance(seed, np.random.RandomState) else seed)

    @contextmanager
    def _start_fit(self) -> Iterator[Session]:
        """Validate the parameters, and restore the previous state if the fit fails. Call `_set_model` inside."""
        self._validate_params()
        previous_state = self.__dict__.copy()
        session = Session(self._n_threads, getattr(self, "callback", None), self.verbose)
        try:
            yield session
            self.report_ = session.report
        except BaseException:
            self.__dict__ = previous_state
            raise

    def _set_model(self, model: Any) -> None:
        """Store a frozen model, fitted or loaded. Subclasses add the attributes that derive from it."""
        columns: Columns = model.columns
        self.model_, self.n_features_in_ = model, columns.count
        self.__dict__.pop("feature_names_in_", None)
        if columns.names:
            self.feature_names_in_ = np.array(columns.names, object)

    def _validate_values(self, X: Any) -> np.ndarray:
        """Return the values of `X`. As in scikit-learn, its columns must match those of the fit, in the same order."""
        table = Table(X, columns := self._model.columns)
        if table.names != columns.names or table.values.shape[1] != columns.count:
            validate_data(self, _select_readings(X, table), reset=False, skip_check_array=True)
        if table.labels and columns.labels and table.labels != columns.labels:
            raise ValueError("the column labels must be those that were passed during fit, in the same order")
        return table.values

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in self.__dict__


def _select_readings(X: Any, table: Table) -> Any:
    """Return the columns of X that `table` holds, in a container from which scikit-learn reads the same names."""
    if not table.names:
        return table.values
    if table.frame is not None:
        return table.frame
    return table.wrap_rows(table.values, table.names) if is_columnar_frame(X) else X


def _serialize_parameter(value: Any) -> Any:
    """Convert a parameter to types that the model file supports. Callbacks and random generators become None."""
    if isinstance(value, Mapping) or hasattr(value, "to_dict"):
        return {key: _serialize_parameter(item) for key, item in value.items()}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return value
    if isinstance(value, tuple):
        return tuple(map(_serialize_parameter, value))
    if isinstance(value, list | Set | range) or (hasattr(value, "__array__") and np.ndim(value)):
        return [_serialize_parameter(item) for item in value]
    return value if isinstance(value, str | int | float | np.generic) else None


def load(path: modelfile.FilePath) -> Any:
    """Return the estimator that `save` wrote. Raise `itnet.runtime.ModelFileError` for a damaged or foreign file.

    Parameters
    ----------
    path : str or path
        A model file of this or an earlier version.

    Returns
    -------
    estimator
        A fitted estimator of the class that was saved.
    """
    model, extras = modelfile.read_model(path)
    try:
        estimator_class = getattr(itnet, extras["estimator"])
        if not issubclass(estimator_class, Estimator):
            raise TypeError(f"{estimator_class} is not an Estimator subclass")
        estimator = estimator_class(**extras["params"])
        estimator._validate_params()
        estimator._set_model(model)
        if extras["report"] is not None:
            estimator.report_ = Report(**extras["report"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise modelfile.ModelFileError(f"{path} does not contain a valid itnet estimator: {error}") from error
    return estimator
