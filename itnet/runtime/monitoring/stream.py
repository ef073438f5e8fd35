"""A live monitor: one row or block at a time, with state that can be saved."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any, Protocol

import numpy as np

from itcore.monitoring.detector import Detector
from itcore.monitoring.events import Reason
from itnet.runtime import modelfile
from itnet.runtime.frozen import Frozen
from itnet.runtime.monitoring.control_chart import ControlChart
from itnet.runtime.monitoring.model import DetectorModel
from itnet.runtime.monitoring.outputs import EventRecord, allocate_outputs, check_blocks
from itnet.runtime.monitoring.results import Event, Findings, Verdict
from itnet.runtime.table import Columns, Table, iter_row_blocks
from itnet.runtime.times import Timeline

MIN_NOISE_ROWS = 8  # a shorter event of the kind "spike" is no lasting change
PROCESS_KINDS = ("process", "stale")
NOTES = {
    Reason.CONFIRMED: "",
    Reason.UNCONFIRMED: "not confirmed",
    Reason.AMBIGUOUS: "cannot be told apart",
    Reason.NO_REDUNDANCY: "no redundancy",
    Reason.COINCIDENT: "other sensors changed too",
    Reason.AT_REST: "at rest or at a limit",
    Reason.PROTECTED: "protected",
    Reason.UNMOVED: "the reading did not move",
    Reason.USUAL: "usual for this sensor",
    Reason.GRADUAL: "it faded gradually",
}


class StreamModel(Protocol):
    """What a stream needs of its `Monitor`."""

    @property
    def columns(self) -> Columns: ...
    @property
    def chart(self) -> ControlChart: ...
    @property
    def detector_model(self) -> DetectorModel: ...
    @property
    def longest_step(self) -> float: ...
    @property
    def fingerprint(self) -> int: ...
    @property
    def revision(self) -> int: ...


class StreamState(Frozen):
    """`arrays` are the fields of the detector's state, with `array_names` such as "events.start_row"."""

    fingerprint: int
    array_names: tuple[str, ...]
    arrays: tuple[np.ndarray, ...]
    time_kind: str | None
    latest_time: float
    revision: int = 0

    def validate(self) -> None:
        self.check_condition(len(self.array_names) == len(self.arrays), "each array must have a name")
        for name, array in zip(self.array_names, self.arrays):
            if name.endswith(("row", "rows", "start")):  # the detector's arithmetic on these must not overflow int64
                self.check_condition(np.all(np.abs(array.astype(float)) < 2**53), f"{name} must be below 2^53")


def create_event(record: EventRecord, labels: Sequence[Any], timeline: Timeline) -> Event:
    sensors = tuple(labels[sensor] for sensor in record.sensors)
    start, end = timeline.decode_tick(record.start_tick), timeline.decode_tick(record.end_tick)
    details = float(record.size), float(record.severity), NOTES[Reason(record.reason)], bool(record.is_ongoing)
    return Event(sensors, record.kind, start, end, record.start_row, record.end_row, *details)


def get_labels(table: Table, columns: Columns) -> Sequence[Any]:
    """Return what events call each sensor: its name, or else the caller's label, or else its index."""
    if table.frame is not None and not columns.names:
        return table.frame.columns[table.order or slice(None)].tolist()
    return columns.names or range(columns.count)


class Stream:
    """Checks rows as they arrive. It belongs to one thread at a time; the model can serve any number of streams.

    Examples
    --------
    >>> import itnet
    >>> plant = itnet.datasets.simulate_plant(500)
    >>> model = itnet.SensorMonitor(model="pca").fit(plant).model_
    >>> stream = model.stream()
    >>> verdict = stream.push(plant.iloc[0].drop("TI-101"))
    >>> print(verdict.missing[0], verdict.changed[0])  # the absent reading is filled
    True True
    """

    def __init__(self, model: StreamModel, detector: Detector) -> None:
        self.model, self._detector = model, detector
        self._timeline = Timeline(model.longest_step)
        self._labels: Sequence[Any] = model.columns.names or range(model.columns.count)

    def push(self, row: Any, time: Any = None) -> Verdict:
        """Check one row.

        Parameters
        ----------
        row : sequence of length n_features, Series or dict
            The readings, with NaN for a missing value. In a Series or dict, by column name, an absent column is
            missing.
        time : date or number, default=None
            The row's time. None takes the name of a Series if that is a date; a row without a time directly follows the
            previous one.

        Returns
        -------
        Verdict
            The result for this row.
        """
        if type(row) is not np.ndarray:
            if time is None and isinstance(getattr(row, "name", None), date):
                time = row.name
            row = self._order_values(row)
        if row.ndim != 1:
            raise ValueError(f"push takes one row, not the shape {row.shape}: use check for a block of rows")
        table = self.model.columns.read(row[None])
        outputs = allocate_outputs(table.values)
        if time is not None:
            _check_finite(table)
        stamps = self._timeline.create_stamps(None if time is None else [time], 1)
        try:
            self._detector.check_rows(table.values, stamps, *outputs, 0, 1)
        except OverflowError:
            table.check_magnitude()
        return Verdict(table, outputs, self.model.chart, self._pop_events())

    def check(self, X: Any, times: Any = None, n_threads: int = 0) -> Findings:
        """Push a block of rows. `events` holds those that were confirmed (`ongoing`) or that ended in the block.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_features)
            Rows in the columns' own units, with NaN for a missing value.
        times : array of shape (n_samples,), default=None
            The date, or time as a number, of each row. None takes a data frame's dates if it has them, and otherwise
            evenly spaced rows.
        n_threads : int, default=0
            The thread count for the control chart; 0 is all that are allowed.

        Returns
        -------
        Findings
            The result for these rows.
        """
        table = self.model.columns.read(X)
        _check_finite(table)  # beforehand, so that a refused block leaves the stream as it was
        stamps = self._timeline.create_stamps(table.times if times is None else times, len(table.values))
        self._labels = self._labels if table.frame is None else get_labels(table, self.model.columns)
        outputs = check_blocks(self._detector, table.values, stamps)
        first_row = int(self._detector.state["plant.row"][0]) + 1 - len(table.values)
        event_rows = [row - first_row for row in self._detector.tracker.update_rows]
        return Findings(table, outputs, self.model.chart, self._pop_events(), n_threads, event_rows)

    @property
    def open_events(self) -> list[Event]:
        """The events that have not ended, as they stand."""
        return self._create_events(self._detector.tracker.list_open_events())

    def acknowledge_event(self, event: Event) -> None:
        """Declare an open event real: close it, stop repairing it, and take the present readings as normal.

        Parameters
        ----------
        event : Event
            One of `open_events`.
        """
        record, state = self._find_open_event(event), self._detector.state
        n_sensors, model = self.model.columns.count, self.model.detector_model
        sensors = slots = [*record.sensors[:1]]
        if record.kind in PROCESS_KINDS:
            sensors, slots = list(range(n_sensors)), [2 * n_sensors, 2 * n_sensors + 1]
            state["memory.offset"] += state["trends.recent_value"] - state["trends.usual_value"]
            state["trends.usual_value"][:] = state["trends.recent_value"]
            for name in ("plant.n_process_rows", "plant.n_repeated_rows", "distances.static", "distances.innovation"):
                state[name][:] = 0
        elif record.kind == "spike":
            std = model.calibration.static_std[sensors] * model.profiles.scaling.scale[sensors]
            if record.end_row - record.start_row >= MIN_NOISE_ROWS:
                variance_scale = np.clip((record.size / std) ** 2, 1, 1e12)
                state["trends.variance_scale"][sensors] = state["trends.volatility"][sensors] = variance_scale
        elif record.kind == "frozen":
            state["runs.is_accepted"][sensors] = True
        else:
            state["memory.offset"][sensors] += state["trends.recent_error"][sensors]
        state["trends.accepted_offset"][sensors] = state["memory.offset"][sensors]
        for name in ("faults.is_open", "faults.is_confirmed", "trends.level"):
            state[name][sensors] = 0
        state["events.n_rows"][slots] = state["plant.has_previous_row"][:] = 0
        self._detector.reload_state()

    def _find_open_event(self, event: Event) -> EventRecord:
        """An event's kind and start can change while it is open, so match it by its sensor and its rows."""
        for record in map(EventRecord._make, self._detector.tracker.list_open_events()):
            if "missing" in (record.kind, event.kind) or record.start_row > event.end_row:
                continue
            if record.kind in PROCESS_KINDS or event.kind in PROCESS_KINDS:
                if record.kind in PROCESS_KINDS and event.kind in PROCESS_KINDS:
                    return record
            elif self._labels[record.sensors[0]] in event.sensors:
                return record
        raise ValueError(f"the {event.kind} event that began at {event.start} is not an open fault or process event")

    def save(self, path: modelfile.FilePath) -> None:
        """Write the stream's state, for `stream(resume=path)` on the same model or on an update by `partial_fit`.

        Parameters
        ----------
        path : str or path
            The file to write atomically.
        """
        arrays, timeline = self._detector.state, self._timeline
        contents = tuple(arrays), tuple(arrays.values()), timeline.kind, timeline.latest
        modelfile.write_model(path, StreamState(self.model.fingerprint, *contents, self.model.revision))

    def load_state(self, path: modelfile.FilePath) -> None:
        """Continue from a file that `save` wrote."""
        saved, arrays = modelfile.load(path), self._detector.state
        if not isinstance(saved, StreamState):
            raise modelfile.ModelFileError(f"{path} holds a model, not the state of a stream")
        contents = dict(zip(saved.array_names, saved.arrays))
        has_shapes = all(name in arrays and arrays[name].shape == array.shape for name, array in contents.items())
        if saved.fingerprint != self.model.fingerprint or not has_shapes:
            raise modelfile.ModelFileError(f"{path} holds the stream of a different model")
        for name, array in contents.items():
            arrays[name][:] = array
        if saved.revision != self.model.revision:  # the updated model has learned what the stream had adapted to
            for name in ("memory.offset", "trends.accepted_offset", "distances.offset", "plant.has_previous_row"):
                arrays[name][:] = 0
        self._detector.reload_state()
        self._timeline = Timeline(self.model.longest_step, saved.time_kind, saved.latest_time)

    def _order_values(self, row: Any) -> np.ndarray:
        names = self.model.columns.names
        if names and hasattr(row, "to_dict") and row.ndim == 1:
            labels = row.index.tolist()
            if tuple(labels) != names and all(isinstance(label, str) for label in labels):
                row = row.to_dict()
        if isinstance(row, Mapping):
            keys = names or range(self.model.columns.count)
            if unknown := row.keys() - keys:
                raise ValueError(f"the model was not fitted on these sensors: {sorted(map(str, unknown))[:10]}")
            row = [row.get(key, np.nan) for key in keys]
        return row.to_numpy() if hasattr(row, "to_numpy") else np.asanyarray(row)

    def _pop_events(self) -> list[Event]:
        tracker = self._detector.tracker
        if not tracker.updates:
            return []
        events = self._create_events(tracker.updates)
        del tracker.updates[:], tracker.update_rows[:]
        return events

    def _create_events(self, records: list[tuple[Any, ...]]) -> list[Event]:
        return [create_event(EventRecord(*record), self._labels, self._timeline) for record in records]


def _check_finite(table: Table) -> None:
    if any(np.isinf(table.values[block]).any() for block in iter_row_blocks(*table.values.shape)):
        table.check_magnitude()
