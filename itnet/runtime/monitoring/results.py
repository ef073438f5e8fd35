"""What a sensor monitor found."""

import dataclasses
import math
from collections.abc import Sequence
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np

from itcore.monitoring import detector
from itcore.monitoring.events import Cell
from itnet.runtime.monitoring.control_chart import ChartPoints, ControlChart
from itnet.runtime.monitoring.outputs import Outputs
from itnet.runtime.table import Table, iter_row_blocks

LIMIT = 1.0  # scores are in multiples of their alarm thresholds


class Status(IntEnum):
    """The class of a row, as an integer enumeration.

    Attributes
    ----------
    HEALTHY : int
        The row is normal.
    SENSOR : int
        A few faulty sensors explain the row.
    PROCESS : int
        The row is abnormal, and no few sensors explain it.
    STALE : int
        The rows have been abnormal for so long that the model needs a new fit.
    EMPTY : int
        The row has no readings.

    Examples
    --------
    >>> from itnet.runtime import Status
    >>> Status(0).name
    'HEALTHY'
    """

    HEALTHY = detector.Status.HEALTHY
    SENSOR = detector.Status.SENSOR
    PROCESS = detector.Status.PROCESS
    STALE = detector.Status.STALE
    EMPTY = detector.Status.EMPTY


@dataclasses.dataclass(frozen=True)
class Event:
    """One fault, upset or outage.

    Attributes
    ----------
    sensors : tuple
        Names, or column numbers. Two sensors cannot be told apart; an upset names the sensor that stood out most.
    kind : {"spike", "bias", "drift", "frozen", "missing", "process", "stale"}
        What happened.
    start : date or number
        The time of the first row, or its index where there are no times.
    end : date or number
        The same for the last row.
    start_row : int
        The index of the first row, counted from the start of the stream.
    end_row : int
        The index of the last row.
    size : float
        Reading minus expected, in the sensor's units: the mean, where a drift has got to, or the root mean square of
        a burst of spikes. NaN if there is none.
    severity : float
        Grows with the evidence and the duration. For ranking events.
    note : str
        Why the readings were left unchanged, or "" if they were repaired: "not confirmed", "cannot be told apart",
        "no redundancy", "other sensors changed too", "the reading did not move", "usual for this sensor", "it faded
        gradually", "at rest or at a limit" or "protected".
    ongoing : bool
        Whether the event had not ended by the latest row.
    sensor : str or int
        The first of `sensors`.

    Examples
    --------
    >>> import itnet
    >>> plant = itnet.datasets.simulate_plant(500)
    >>> monitor = itnet.SensorMonitor(model="pca").fit(plant)
    >>> plant.iloc[100:110, 0] = None
    >>> [(event.sensor, event.start_row) for event in monitor.check(plant).events if event.kind == "missing"]
    [('TI-101', 100)]
    """

    sensors: tuple[Any, ...]
    kind: str
    start: Any
    end: Any
    start_row: int
    end_row: int
    size: float
    severity: float
    note: str
    ongoing: bool

    @property
    def sensor(self) -> Any:
        return self.sensors[0] if self.sensors else None

    def to_dict(self) -> dict[str, Any]:
        """The fields in forms that JSON can hold."""
        times = {"start": _format_time(self.start), "end": _format_time(self.end)}
        return vars(self) | times | {"sensors": list(self.sensors), "size": _replace_non_finite(self.size)}


class Findings:
    """The result of `check`: DataFrames and Series for a DataFrame, otherwise arrays.

    Attributes
    ----------
    score : array of shape (n_samples,)
        The strongest evidence against each row, in multiples of its threshold. NaN for a row with no readings.
    limit : array of shape (n_samples,)
        The score above which a row alarms.
    alarm : boolean array of shape (n_samples,)
        `score > limit`. Also true for a row with no readings, and false once the model is stale.
    status : array of shape (n_samples,)
        Values of `Status`.
    spe : array of shape (n_samples,)
        The squared prediction error (Q) of the least-squares projection, in scaled units. This control chart is
        computed on first use, and plays no part in `alarm`.
    spe_limit : array of shape (n_samples,)
        Its control limit.
    t2 : array of shape (n_samples,)
        Hotelling's T² of the latent variables.
    t2_limit : array of shape (n_samples,)
        Its control limit.
    latent : array of shape (n_samples, n_components)
        The latent variables.
    expected : array of shape (n_samples, n_features)
        Each sensor's estimate from the other sensors, in its units.
    std : array of shape (n_samples, n_features)
        The standard deviation of that estimate's error.
    contributions : array of shape (n_samples, n_features)
        `(reading - expected) / std`.
    faulty : boolean array of shape (n_samples, n_features)
        The flagged readings, repaired or not.
    missing : boolean array of shape (n_samples, n_features)
        The gaps.
    changed : boolean array of shape (n_samples, n_features)
        The filled gaps and the repaired readings.
    rectified : array of shape (n_samples, n_features)
        The input, with estimates in the `changed` cells. A sentinel value that has no estimate becomes NaN.
    events : list of Event
        The faults, outages and process events.
    event_rows : list of int
        From `Stream.check` only: for each event, the row of the block on which `push` would have reported it.

    Examples
    --------
    >>> import itnet
    >>> plant = itnet.datasets.simulate_plant(500)
    >>> monitor = itnet.SensorMonitor(model="pca").fit(plant)
    >>> plant.iloc[100, 0] = -9999
    >>> findings = monitor.check(plant)
    >>> print(findings.faulty.iloc[100, 0], findings.changed.iloc[100, 0])
    True True
    """

    def __init__(
        self,
        table: Table,
        outputs: Outputs,
        chart: ControlChart,
        events: list[Event],
        n_threads: int = 1,
        event_rows: Sequence[int] = (),
    ) -> None:
        self._table, self._outputs, self._chart, self.events = table, outputs, chart, events
        self._n_threads, self.event_rows = n_threads, event_rows

    def take(self, rows: Any) -> Findings:
        """Return the findings for some rows, without the events.

        Parameters
        ----------
        rows : array of int, or boolean array of shape (n_samples,)
            The indices of the rows, or their mask.

        Returns
        -------
        Findings
            Those rows' results.
        """
        return Findings(self._table.take_rows(rows), self._outputs.select_rows(rows), self._chart, [], self._n_threads)

    def _wrap_cells(self, cells: np.ndarray) -> Any:
        return self._table.wrap_cells(cells)

    def _wrap_rows(self, values: np.ndarray) -> Any:
        return self._table.wrap_rows(values)

    def _has_flag(self, flag: int) -> np.ndarray:
        return (self._outputs.flags[:, :-1] & np.uint8(flag)).astype(bool)

    @cached_property
    def score(self) -> Any:
        return self._wrap_rows(self._outputs.scores)

    @cached_property
    def limit(self) -> Any:
        return self._wrap_rows(np.full(len(self._outputs.scores), LIMIT))

    @cached_property
    def status(self) -> Any:
        return self._wrap_rows(self._outputs.flags[:, -1].copy())

    @cached_property
    def alarm(self) -> Any:
        return self._wrap_rows(_IS_ALARM[self._outputs.flags[:, -1]])

    @cached_property
    def expected(self) -> Any:
        return self._wrap_cells(self._outputs.values[0])

    @cached_property
    def rectified(self) -> Any:
        return self._wrap_cells(self._outputs.values[1])

    @cached_property
    def std(self) -> Any:
        return self._wrap_cells(self._outputs.measures[0])

    @cached_property
    def contributions(self) -> Any:
        return self._wrap_cells(self._outputs.measures[1])

    @cached_property
    def faulty(self) -> Any:
        return self._wrap_cells(self._has_flag(Cell.FAULTY))

    @cached_property
    def missing(self) -> Any:
        return self._wrap_cells(self._has_flag(Cell.MISSING))

    @cached_property
    def changed(self) -> Any:
        return self._wrap_cells(self._has_flag(Cell.CHANGED))

    @cached_property
    def _points(self) -> ChartPoints:
        # The readings are rebuilt, because the caller may have reused their memory by now.
        (expected, _), (std, z_scores) = self._outputs.values, self._outputs.measures
        blocks = iter_row_blocks(*expected.shape)
        parts = [
            self._chart.compute_points(expected[block] + std[block] * z_scores[block], self._n_threads)
            for block in blocks
        ]
        return ChartPoints(*map(np.concatenate, zip(*parts)))

    @property
    def latent(self) -> Any:
        return self._wrap_rows(self._points.latent)

    @property
    def spe(self) -> Any:
        return self._wrap_rows(self._points.spe)

    @property
    def spe_limit(self) -> Any:
        return self._wrap_rows(self._points.spe_limit)

    @property
    def t2(self) -> Any:
        return self._wrap_rows(self._points.t2)

    @property
    def t2_limit(self) -> Any:
        return self._wrap_rows(np.full(len(self._outputs.scores), self._chart.t2_limit))

    def __repr__(self) -> str:
        counts = f"{np.sum(self.alarm)} alarms, {self._has_flag(Cell.CHANGED).sum()} cells changed"
        return f"<{type(self).__name__}: {len(self._outputs.scores)} rows, {counts}, {len(self.events)} events>"


class Verdict(Findings):
    """The result of `push`: the same fields for one row, as scalars and 1-D arrays in the model's column order.

    `events` holds those that were confirmed (`ongoing`) or that ended on this row.

    Examples
    --------
    >>> import itnet
    >>> plant = itnet.datasets.simulate_plant(500)
    >>> monitor = itnet.SensorMonitor(model="pca").fit(plant)
    >>> monitor.stream().push(plant.iloc[0]).rectified.shape
    (12,)
    """

    def _wrap_cells(self, cells: np.ndarray) -> Any:
        return cells[0]

    def _wrap_rows(self, values: np.ndarray) -> Any:
        return values.item() if values.ndim == 1 else values[0]


_IS_ALARM = np.array([status not in (Status.HEALTHY, Status.STALE) for status in Status])


def _format_time(time: Any) -> Any:
    time = time.item() if isinstance(time, np.generic) else time
    return time.isoformat() if hasattr(time, "isoformat") else time


def _replace_non_finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
