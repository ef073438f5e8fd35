"""The frozen model of SensorMonitor."""

from functools import cached_property
from typing import Any

import numpy as np

from itcore.monitoring.detector import Detector
from itnet.runtime import modelfile
from itnet.runtime.frozen import Frozen
from itnet.runtime.monitoring.control_chart import ControlChart
from itnet.runtime.monitoring.hindsight import check_in_hindsight
from itnet.runtime.monitoring.model import DetectorModel
from itnet.runtime.monitoring.outputs import EventRecord, Outputs, check_blocks, collect_events
from itnet.runtime.monitoring.results import Findings
from itnet.runtime.monitoring.stream import Stream, create_event, get_labels
from itnet.runtime.reducer import Reducer
from itnet.runtime.table import Columns
from itnet.runtime.times import Timeline


class Monitor(Frozen):
    """The frozen model of `SensorMonitor`.

    `redundancy` is the fraction of each sensor's variance that the others explain on held-out rows.

    Rows more than `longest_step` apart (in seconds, for dates) are not compared with each other. A saved stream
    resumes on a model with the same `fingerprint`, which `partial_fit` keeps while it counts up `revision`.

    Examples
    --------
    >>> import itnet
    >>> plant = itnet.datasets.simulate_plant(500)
    >>> model = itnet.SensorMonitor(model="pca").fit(plant).model_
    >>> model.check(plant[:10]).rectified.shape
    (10, 12)
    """

    columns: Columns
    chart: ControlChart
    detector_model: DetectorModel
    redundancy: np.ndarray
    longest_step: float
    fingerprint: int
    revision: int = 0

    def validate(self) -> None:
        counts = {self.columns.count, self.detector_model.n_sensors, self.reducer.columns.count}
        self.check_condition(len(counts) == 1, "every part must have the same sensors")
        self.check_array("redundancy", self.columns.count)

    @property
    def reducer(self) -> Reducer:
        return self.chart.reducer

    @property
    def roles(self) -> tuple[str, ...]:
        """Each sensor's inferred role. Only a "measurement" is ever repaired."""
        return self.detector_model.profiles.roles

    @property
    def detection_limits(self) -> np.ndarray:
        """The smallest lasting bias in each sensor, in its units, that is flagged in most of its rows."""
        return self.detector_model.detection_limits

    def check(self, X: Any, times: Any = None, n_threads: int = 0, *, hindsight: bool = False) -> Findings:
        """Detect, identify and rectify faults in `X`, as a new stream would. See `SensorMonitor.check`."""
        table, timeline = self.columns.read(X), Timeline(self.longest_step)
        times = table.times if times is None else times
        stamps, is_reversed = timeline.create_oldest_first_stamps(times, len(table.values))
        values = table.values[::-1] if is_reversed else table.values
        try:
            outputs, records = (
                check_in_hindsight(self.detector_model, values, stamps, n_threads)[:2]
                if hindsight
                else self._check(values, stamps)
            )
        except OverflowError:
            table.check_magnitude()
            raise
        if is_reversed:
            outputs = outputs.select_rows(slice(None, None, -1))
        labels = get_labels(table, self.columns)
        events = [create_event(record, labels, timeline) for record in records]
        return Findings(table, outputs, self.chart, events, n_threads)

    def stream(self, resume: modelfile.FilePath | None = None) -> Stream:
        """Return a live monitor: new, or as `Stream.save` left it in the file `resume`."""
        stream = Stream(self, self.detector_model.create_detector())
        if resume is not None:
            stream.load_state(resume)
        return stream

    def _check(self, values: np.ndarray, stamps: np.ndarray | None) -> tuple[Outputs, list[EventRecord]]:
        """Reuse an idle detector: resetting one is far quicker than creating one."""
        try:
            detector = self._idle_detectors.pop()
        except IndexError:
            detector = self.detector_model.create_detector()
        results = check_blocks(detector, values, stamps), collect_events(detector)
        detector.reset_state()
        self._idle_detectors.append(detector)
        return results

    @cached_property
    def _idle_detectors(self) -> list[Detector]:
        return []
