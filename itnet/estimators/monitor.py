"""Detection, identification and rectification of sensor faults."""

import dataclasses
from collections.abc import Mapping
from numbers import Real
from typing import Any, ClassVar, Self

from sklearn.utils import Tags
from sklearn.utils._param_validation import Interval, StrOptions

from itnet.estimators.base import Estimator, create_integer_interval
from itnet.runtime.modelfile import FilePath
from itnet.runtime.monitoring.model import REPAIR_MODES
from itnet.runtime.monitoring.monitor import Monitor
from itnet.runtime.monitoring.results import Findings
from itnet.runtime.monitoring.stream import Stream
from itnet.training.cluster import is_dask_collection
from itnet.training.monitoring.fit import fit_monitor
from itnet.training.monitoring.network import NetworkFitter
from itnet.training.monitoring.options import MonitorOptions
from itnet.training.network.options import MAX_COMPONENTS, MAX_HIDDEN

AUTO = StrOptions({"auto"})


class SensorMonitor(Estimator):
    """Finds bad sensors, says which they are, and repairs their readings, in batch or live.

    Parameters
    ----------
    false_alarm_rate : float, default=0.01
        The fraction of healthy rows that may alarm. Thresholds come from later rows of the training data, under models
        of the earlier rows.
    time_ordered : bool, default=True
        Whether rows follow each other in time. If not, each row is checked alone, and no sensor is called frozen.
    repair : {"confirmed", "gaps", "none"}, default="confirmed"
        What `rectified` changes: missing values and the readings confirmed to be a sensor's fault, only missing
        values, or nothing. Faults are flagged in every mode.
    protected_columns : list, default=None
        The names, indices or patterns, such as ``"*_SP"``, of columns that are used as evidence and may be flagged, but
        are never changed or filled.
    valid_ranges : dict, default=None
        From a name, index or pattern to (low, high), where None is no limit. A reading outside is a confirmed fault.
    model : {"itnet", "pca"}, default="itnet"
        An IT-net, or the linear model of `MaskedPCA`.
    n_components : int or "auto", default="auto"
        As for `ITNet`. For "pca", "auto" keeps 90% of the variance. So does a net of over six components
        whose curvature does not pay, up to twelve.
    n_hidden : int or "auto", default="auto"
        The number of hidden units of the net.
    max_faults : int or "auto", default="auto"
        A row that needs more sensors than this to explain it is a process upset. Frozen sensors do not count.
        "auto" is a third of the sensors, and at most 4.
    angles : "auto", None, list or dict, default="auto"
        Columns that wrap at 360, or a dict from each to its full turn. "auto" takes the columns that span 0 to 360
        and step from one end to the other.
    stale_after : int, default=1000
        After this many rows that no sensor fault explains, the model is called stale and stops alarming for them.
    n_threads : int, default=None
        For the fit, hindsight and the control chart; by default, all that the process may use. Results do not depend
        on it.
    random_state : int, Generator, RandomState or None, default=0
        Seeds the fit. With an int, equal data gives an equal model.
    verbose : int, default=0
        Show progress bars.

    Attributes
    ----------
    model_ : itnet.runtime.Monitor
        The frozen model.
    n_components_ : int
        The number of latent variables.
    n_hidden_ : int
        The number of hidden units.
    nonlinear_ : bool
        Whether the net's curvature paid on held-out rows. If not, faults are tested against a linear model.
    redundancy_ : ndarray of shape (n_features,)
        The fraction of each sensor's variance that the other sensors explain on held-out rows.
    detection_limits_ : ndarray of shape (n_features,)
        The smallest lasting bias that is flagged in most of its rows, in each sensor's units.
    roles_ : tuple of str
        "measurement", "set point", "control loop", "switch", "counter", "constant" or "empty", as inferred from the
        data. Only a measurement is repaired.
    report_ : Report
        Why the fit stopped, its loss per iteration, and its seconds per phase.

    Examples
    --------
    >>> import itnet
    >>> plant = itnet.datasets.simulate_plant(2200)
    >>> history, today = plant[:2000], plant[2000:].copy()
    >>> today.iloc[10:40, 0] += 10
    >>> findings = itnet.SensorMonitor(n_components=3).fit(history).check(today)
    >>> event = max(findings.events, key=lambda event: event.severity)
    >>> event.sensor, event.kind, event.start_row, round(event.size)
    ('TI-101', 'bias', 10, 10)
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **Estimator._parameter_constraints,
        "false_alarm_rate": [Interval(Real, 0, 0.5, closed="right")],
        "time_ordered": ["boolean"],
        "repair": [StrOptions(set(REPAIR_MODES))],
        "protected_columns": [str, int, set, "array-like", None],
        "valid_ranges": [Mapping, None],
        "model": [StrOptions({"itnet", "pca"})],
        "n_components": [create_integer_interval(1, MAX_COMPONENTS), AUTO],
        "n_hidden": [create_integer_interval(0, MAX_HIDDEN), AUTO],
        "max_faults": [create_integer_interval(1), AUTO],
        "angles": [str, int, dict, "array-like", None],
        "stale_after": [create_integer_interval(1, 10**15)],
    }

    def __init__(
        self,
        false_alarm_rate: float = 0.01,
        *,
        time_ordered: bool = True,
        repair: str = "confirmed",
        protected_columns: Any = None,
        valid_ranges: Mapping[Any, tuple[float | None, float | None]] | None = None,
        model: str = "itnet",
        n_components: int | str = "auto",
        n_hidden: int | str = "auto",
        max_faults: int | str = "auto",
        angles: Any = "auto",
        stale_after: int = 1000,
        n_threads: int | None = None,
        random_state: Any = 0,
        verbose: int = 0,
    ) -> None:
        self.false_alarm_rate = false_alarm_rate
        self.time_ordered = time_ordered
        self.repair = repair
        self.protected_columns = protected_columns
        self.valid_ranges = valid_ranges
        self.model = model
        self.n_components = n_components
        self.n_hidden = n_hidden
        self.max_faults = max_faults
        self.angles = angles
        self.stale_after = stale_after
        self.n_threads = n_threads
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None, times: Any = None) -> Self:
        """Learn from a history that is mostly healthy; spikes, gaps, freezes, biases and shutdowns do no harm.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_features)
            The training rows, with NaN for a missing value. A memory map or a Dask collection works too.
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
        return self._fit(X, times, None)

    def partial_fit(self, X: Any, y: Any = None, times: Any = None) -> Self:
        """Accept the behaviour in `X` as normal too, without the earlier rows. Saved streams resume on the result.

        The first call on an unfitted monitor is `fit`.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_features)
            The new rows, with NaN for a missing value. A memory map or a Dask collection works too.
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
        return self._fit(X, times, getattr(self, "model_", None))

    def _fit(self, X: Any, times: Any, previous: Monitor | None) -> Self:
        with self._start_fit() as session:
            options = MonitorOptions(*(getattr(self, field.name) for field in dataclasses.fields(MonitorOptions)))
            network = NetworkFitter(self.model, self.n_components, self.n_hidden, session, self._create_rng)
            if previous is not None and not (previous.columns.names and hasattr(X, "columns")):
                self._validate_values(X[:1].compute() if is_dask_collection(X) else X)
            self._set_model(fit_monitor(X, times, options, network, previous))
        return self

    def check(self, X: Any, times: Any = None, *, hindsight: bool = False) -> Findings:
        """Score each row, identify faulty sensors, and rectify their cells and the gaps. Columns are matched by name.

        Without `hindsight`, the answers are those of a new `stream` given the rows one by one, so none depends on a
        later row. A Dask collection is computed, since the result is in memory.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_features)
            Rows in the columns' own units, with NaN for a missing value.
        times : array of shape (n_samples,), default=None
            The date, or time as a number, of each row. None takes a data frame's dates if it has them, and otherwise
            evenly spaced rows.
        hindsight : bool, default=False
            Also use the rows after each fault, which finds and confirms more, and flags each event from its first row.
            It is for cleaning a file.

        Returns
        -------
        itnet.runtime.Findings
            The result for each row and cell, and the events.
        """
        X = X.compute() if is_dask_collection(X) else X
        return self._model.check(X, times, self._n_threads, hindsight=hindsight)

    def stream(self, resume: FilePath | None = None) -> Stream:
        """Return a live monitor.

        Parameters
        ----------
        resume : str or path, default=None
            A file that an earlier stream's `save` wrote; None starts with no earlier rows.

        Returns
        -------
        itnet.runtime.Stream
            Its `push(row)` checks one row.
        """
        return self._model.stream(resume)

    def _set_model(self, model: Monitor) -> None:
        super()._set_model(model)
        self.n_components_, self.n_hidden_ = model.reducer.net.n_inputs, model.reducer.net.n_hidden
        self.nonlinear_, self.redundancy_ = bool(model.detector_model.row_model.codebook.size), model.redundancy
        self.detection_limits_, self.roles_ = model.detection_limits, model.roles

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags
