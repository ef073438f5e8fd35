"""Surrogate: a fast approximation of a simulator with many outputs."""

import copy
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils._param_validation import Interval, StrOptions

from itnet.estimators.base import Estimator, create_integer_interval
from itnet.estimators.surrogate_analysis import SurrogateAnalysis
from itnet.estimators.surrogate_prediction import SurrogatePrediction
from itnet.runtime.surrogate.emulator import Emulator, check_runs, convert_to_2d
from itnet.runtime.surrogate.inputs import Categories, format_category, replace_categories
from itnet.runtime.surrogate.runs import Runs, Validation
from itnet.runtime.table import Columns, Table
from itnet.training.cluster import Cluster, can_distribute
from itnet.training.loop import Progress, Session
from itnet.training.surrogate import dataset
from itnet.training.surrogate.fit import fit_emulator
from itnet.training.surrogate.options import (
    MAX_UNITS,
    SurrogateOptions,
    check_data_size,
    check_value_count,
    create_options,
)
from itnet.training.surrogate.shard import RunShard, create_shard, merge_shards

MAX_KEPT_CELLS = 1 << 24  # for keep_runs="auto"
MAX_NETS = 256
AUTO = StrOptions({"auto"})


class Surrogate(SurrogatePrediction, SurrogateAnalysis):
    """Emulate a simulator: Gaussian processes and perceptrons that predict the principal components of its outputs.

    With no arguments it sizes, regularises and stops itself. The net of the output-rotation paper is
    ``Surrogate(n_hidden=(40,), n_components=50, rotation="random", solver="rprop", loss="target",
    output="sigmoid", max_iter=10_000)``.

    Parameters
    ----------
    n_hidden : tuple of int, int or "auto", default="auto"
        The layers between the inputs and the last units, of which there is one for each component.
    n_components : int or "auto", default="auto"
        Principal components of the outputs. "auto" keeps nearly all the variance, with at most 128.
    rotation : None, "random", "optimized" or an orthonormal matrix, default=None
        Rotates the components before they are scaled, as in `RotatedPCA`.
    solver : "auto", "rprop", "lbfgs" or "gradient", default="auto"
        "auto" takes curvature-aware mini-batch steps and validates them on held-out rows. The others take full-batch
        steps on all rows, with no early stopping and no Gaussian process.
    loss : "data" or "target", default="data"
        Minimise the squared error of the outputs, or that of the range-scaled components.
    output : "linear" or "sigmoid", default="linear"
        The last units.
    activation : "auto", "silu" or "sigmoid", default="auto"
        The other units. "auto" is the sigmoid if the last units are, and otherwise SiLU.
    log : bool, or list of output names or positions, default=False
        Outputs to model by their logarithm, which must be positive. Predictions are in the original units.
    output_weights : "auto", "standard", None, array of shape (n_outputs,) or dict by name, default="auto"
        The weight of each output's squared error. None is 1 each, and "standard" is one over the variance. "auto" is 1,
        but more for outputs with less than a tenth of the largest standard deviation, so that they are learned.
    penalty : float or "auto", default="auto"
        Times the sum of squared weights, added to a loss that is 1 for predicting the mean. "auto" follows the
        held-out error with solver="auto", and is otherwise 0.
    n_nets : int or "auto", default="auto"
        Nets to average. "auto" is 3 for solver="auto" on up to 2,000 rows, and otherwise 1.
    gaussian_process : bool, default=True
        Stack Gaussian processes where held-out rows favour them. False predicts faster, and keeps the training
        inputs out of the model.
    transform_inputs : bool, default=True
        Model logarithms of inputs where that lowers the held-out error.
    transform_outputs : bool, default=True
        Model logarithms or square roots of outputs where that lowers the held-out error.
    non_negative : bool or "auto", default="auto"
        Clip predictions at 0. "auto" clips the outputs that no run made negative.
    exclude_diverged : bool, default=True
        Leave out, with a warning, isolated runs that are grossly inconsistent with the others.
    keep_runs : bool or "auto", default="auto"
        Keep the training data, which `partial_fit` needs. "auto" keeps up to 16,777,216 values, in memory only. True
        keeps any amount, and also writes it to a model file or pickle.
    max_iter : int or None, default=None
        Epochs, or for solver="auto" rounds of 50 steps. None chooses.
    tol : float or None, default=None
        Stop when the loss has long improved by less than this fraction. None is 0.001 for solver="auto", else 0.
    checkpoint : path or None, default=None
        A file that holds the fit's progress, from which the same call resumes after a crash.
    callback : callable or None, default=None
        Gets a `Progress` after each iteration, and stops the fit by returning True.
    n_threads : int or None, default=None
        None uses all that are allowed. Results do not depend on it.
    random_state : int, Generator, RandomState or None, default=0
        Seeds the fit. With an int, equal data gives an equal model.
    verbose : int, default=0
        Show a progress bar.

    Attributes
    ----------
    model_ : itnet.runtime.Emulator
        The frozen model. It holds no training runs.
    validation_ : itnet.runtime.Validation
        Held-out errors, interval coverage, and the suspect and failed runs. It needs solver="auto".
    n_components_ : int
        The number of principal components of the outputs.
    output_matrix_ : ndarray of shape (n_outputs, n_components)
        The fixed output layer M_L, from the last units to the outputs (or their logarithms or square roots).
    output_bias_ : ndarray of shape (n_outputs,)
        That layer's bias, b_L.
    report_ : Report
        With solver="auto", `loss` is the best held-out loss so far.
    n_iter_ : int
        The number of iterations.

    Examples
    --------
    >>> import numpy as np
    >>> from itnet import Surrogate
    >>> X = np.random.default_rng(0).uniform(1, 2, (30, 2))
    >>> Y = np.column_stack([X[:, 0] * X[:, 1], X[:, 0] ** 2])
    >>> surrogate = Surrogate().fit(X, Y)
    >>> surrogate.predict([[1.5, 1.2]]).round(2)
    array([[1.8 , 2.25]])
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **Estimator._parameter_constraints,
        "n_hidden": [AUTO, create_integer_interval(1), "array-like"],
        "n_components": [AUTO, create_integer_interval(1, MAX_UNITS)],
        "rotation": [None, StrOptions({"random", "optimized"}), "array-like"],
        "solver": [StrOptions({"auto", "rprop", "lbfgs", "gradient"})],
        "loss": [StrOptions({"data", "target"})],
        "output": [StrOptions({"linear", "sigmoid"})],
        "activation": [StrOptions({"auto", "silu", "sigmoid"})],
        "log": ["boolean", "array-like"],
        "output_weights": [None, StrOptions({"auto", "standard"}), dict, "array-like"],
        "penalty": [AUTO, Interval(Real, 0, None, closed="left")],
        "n_nets": [AUTO, create_integer_interval(1, MAX_NETS)],
        "gaussian_process": ["boolean"],
        "transform_inputs": ["boolean"],
        "transform_outputs": ["boolean"],
        "non_negative": [AUTO, bool],
        "exclude_diverged": ["boolean"],
        "keep_runs": [AUTO, "boolean"],
        "max_iter": [None, create_integer_interval(1)],
        "tol": [None, Interval(Real, 0, None, closed="left")],
        "checkpoint": [str, os.PathLike, None],
        "callback": [None, callable],
    }
    model_: Emulator
    _training_records: Mapping[str, Any] = {}  # the values of the Emulator fields that `model_` leaves out

    def __init__(
        self,
        n_hidden: Any = "auto",
        n_components: int | str = "auto",
        *,
        rotation: Any = None,
        solver: str = "auto",
        loss: str = "data",
        output: str = "linear",
        activation: str = "auto",
        log: Any = False,
        output_weights: Any = "auto",
        penalty: float | str = "auto",
        n_nets: int | str = "auto",
        gaussian_process: bool = True,
        transform_inputs: bool = True,
        transform_outputs: bool = True,
        non_negative: bool | str = "auto",
        exclude_diverged: bool = True,
        keep_runs: bool | str = "auto",
        max_iter: int | None = None,
        tol: float | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        callback: Callable[[Progress], Any] | None = None,
        n_threads: int | None = None,
        random_state: Any = 0,
        verbose: int = 0,
    ) -> None:
        self.n_hidden = n_hidden
        self.n_components = n_components
        self.rotation = rotation
        self.solver = solver
        self.loss = loss
        self.output = output
        self.activation = activation
        self.log = log
        self.output_weights = output_weights
        self.penalty = penalty
        self.n_nets = n_nets
        self.gaussian_process = gaussian_process
        self.transform_inputs = transform_inputs
        self.transform_outputs = transform_outputs
        self.non_negative = non_negative
        self.exclude_diverged = exclude_diverged
        self.keep_runs = keep_runs
        self.max_iter = max_iter
        self.tol = tol
        self.checkpoint = checkpoint
        self.callback = callback
        self.n_threads = n_threads
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Learn from runs of the simulator. `X` and `y` may also be memory maps or Dask collections.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_inputs)
            The inputs of each run, in their own units, without missing values. Text columns are categorical inputs.
        y : array or data frame of shape (n_samples, n_outputs) or (n_samples,)
            The simulator's outputs, with NaN for a missing value.
        sample_weight : array of shape (n_samples,), default=None
            A non-negative weight on each row's squared error.
        groups : array of shape (n_samples,), default=None
            A label for each row. Rows with one label, such as the time steps of a run, are held out together.

        Returns
        -------
        self
            The fitted estimator.
        """
        with self._start_fit() as session:
            self._fit_tables(session, X, y, sample_weight, groups, self.keep_runs)
        self._warn_of_suspect_runs()
        return self

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Add runs: the result is that of `fit` on the earlier runs followed by these.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_inputs)
            The inputs of each run, in their own units, without missing values.
        y : array or data frame of shape (n_samples, n_outputs) or (n_samples,)
            The simulator's outputs, with NaN for a missing value.
        sample_weight : array of shape (n_samples,), default=None
            A non-negative weight on each row's squared error.
        groups : array of shape (n_samples,), default=None
            A label for each row. Rows with one label, such as the time steps of a run, are held out together.

        Returns
        -------
        self
            The fitted estimator.
        """
        with self._start_fit() as session:
            if self.__sklearn_is_fitted__():
                self._add_runs(session, X, y, sample_weight, groups)
            else:
                self._fit_tables(session, X, y, sample_weight, groups, bool(self.keep_runs))
        self._warn_of_suspect_runs()
        return self

    def _fit_tables(self, session: Session, X: Any, y: Any, sample_weight: Any, groups: Any, keep_runs: Any) -> None:
        if y is None:
            raise ValueError("Surrogate requires y to be passed, but the target y is None")
        y = y if hasattr(y, "shape") else np.asarray(y)
        check_value_count(getattr(X, "shape", ()), y.shape, is_distributed=can_distribute(X))
        is_1d_output, categories = len(y.shape) == 1, dataset.find_categories(X)
        cluster = Cluster([X, y]) if can_distribute(X) else None
        X = replace_categories(X, categories) if categories else X
        X_table, y_table = (Table(X), Table(convert_to_2d(y))) if cluster is None else cluster.head
        inputs, outputs = X_table.columns, Columns(1) if is_1d_output else y_table.columns
        is_named = is_1d_output and isinstance(getattr(y, "name", None), str)
        options = create_options(self, Columns(1, (y.name,)) if is_named else outputs)
        n_rows = len(X_table.values) if cluster is None else cluster.n_rows
        n_features = inputs.count + sum(len(labels) - 1 for labels in categories if labels)
        check_value_count((n_rows, inputs.count + outputs.count), is_distributed=cluster is not None)
        check_data_size(len(X_table.values) if cluster is None else min(n_rows, 1 << 16), n_features, outputs.count)
        weights = dataset.validate_sample_weight(sample_weight, n_rows)
        codes, labels = dataset.encode_groups(groups, n_rows)
        if cluster is None:
            check_runs(X_table, y_table, options.log)
            arrays = X_table.values, y_table.values, weights, codes
            model = self._fit_arrays(session, *arrays, inputs, categories, outputs, options)
            is_small = X_table.values.size + y_table.values.size <= MAX_KEPT_CELLS
            if is_small if keep_runs == "auto" else keep_runs:
                model = dataclasses.replace(model, runs=Runs(*arrays, tuple(map(format_category, labels))))
        else:
            rng, n_groups = self._create_rng(), None
            factory = functools.partial(create_shard, options.log, int(rng.integers(2**31)))
            if sample_weight is not None or groups is not None:
                annotations, n_groups = dataset.annotate_runs(weights, codes, rng)
                cluster = Cluster([X, y, annotations])
            rows = cluster.make_shards(factory, merge_shards)
            model = fit_emulator(rows, inputs, outputs, options, session, rng, n_groups=n_groups)
        output_name = y.name if is_named else None
        self._set_model(dataclasses.replace(model, is_1d_output=is_1d_output, output_name=output_name))

    def _add_runs(self, session: Session, X: Any, y: Any, sample_weight: Any, groups: Any) -> None:
        earlier, outputs = self.model_, self.model_.data_transform.layer.columns
        if (earlier_runs := self._training_records.get("runs")) is None:
            raise ValueError(
                "partial_fit needs the earlier runs, which this surrogate lacks: call fit on all runs. With "
                "keep_runs=True, they are kept at any size, and in a model file or pickle"
            )
        options = create_options(self, Columns(1, (earlier.output_name,)) if earlier.output_name else outputs)
        categories = dataset.extend_categories(X, earlier.categories)
        X_table, y_table = Table(self._validate_inputs(X, categories)), outputs.read(convert_to_2d(y))
        check_runs(X_table, y_table, options.log)
        n_rows = len(X_table.values)
        weights = dataset.validate_sample_weight(sample_weight, n_rows)
        codes, labels = dataset.encode_groups(groups, n_rows)
        later_runs = Runs(X_table.values, y_table.values, weights, codes, tuple(map(format_category, labels)))
        runs = dataset.append_runs(earlier_runs, later_runs)
        check_data_size(len(runs.inputs), sum(len(labels) or 1 for labels in categories), outputs.count)
        arrays = runs.inputs, runs.outputs, runs.weights, runs.groups
        model = self._fit_arrays(session, *arrays, earlier.columns, categories, outputs, options)
        self._set_model(
            dataclasses.replace(model, runs=runs, is_1d_output=earlier.is_1d_output, output_name=earlier.output_name)
        )

    def _fit_arrays(
        self,
        session: Session,
        X: np.ndarray,
        Y: np.ndarray,
        weights: np.ndarray,
        groups: np.ndarray | None,
        inputs: Columns,
        categories: Categories,
        outputs: Columns,
        options: SurrogateOptions,
    ) -> Emulator:
        rng, indices = self._create_rng(), np.arange(len(X))
        seed = int(rng.integers(2**31))
        if len(X) <= dataset.MAX_MERGED_ROWS:
            indices, weights, groups = dataset.merge_repeated_runs(X, Y, weights, groups)
            X, Y = X[indices], Y[indices]
        annotations, n_groups = dataset.annotate_runs(weights, groups, rng)
        annotations[:, 0] = indices
        rows = RunShard(X, Y, seed, session.n_threads, annotations)
        return fit_emulator(rows, inputs, outputs, options, session, rng, categories, n_groups)

    def _warn_of_suspect_runs(self) -> None:
        if self.model_.validation and len(runs := self.model_.validation.suspect_runs):
            message = f"{len(runs)} run(s) seem to have diverged, and were excluded: rows {runs[:10].tolist()}"
            warnings.warn(f"{message}. To keep them, set exclude_diverged=False", stacklevel=3)

    @property
    def validation_(self) -> Validation:
        if self._model.validation is None:
            raise AttributeError(
                "validation_ needs a completed fit with solver='auto' on at least 5 runs. A model from a format-1 "
                "file must be fitted again"
            )
        return self._training_records.get("validation", self._model.validation)

    def _set_model(self, model: Emulator) -> None:
        self._training_records = {"runs": model.runs, "validation": model.validation}
        super()._set_model(model.remove_runs())
        layer, sqrt_output_weight = model.data_transform.layer, model.data_transform.sqrt_output_weight
        self.n_components_ = len(layer.inverse_scale)
        self.output_matrix_, self.output_bias_ = (
            layer.matrix / sqrt_output_weight[:, None],
            layer.bias / sqrt_output_weight,
        )

    @property
    def _writes_runs(self) -> bool:
        return self.keep_runs != "auto" and bool(self.keep_runs)

    def _get_saved_model(self) -> Emulator:
        return dataclasses.replace(self._model, **self._training_records) if self._writes_runs else self._model

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {name: value for name, value in state.items() if name != "_training_records" or self._writes_runs}

    def __copy__(self) -> Self:
        """Unlike a pickle, a copy keeps the runs."""
        clone = object.__new__(type(self))
        clone.__dict__.update(vars(self))
        return clone

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__dict__.update(copy.deepcopy(vars(self), memo))
        return clone
