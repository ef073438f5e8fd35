"""One pass of the compiled detector over a block of rows."""

from typing import Any, NamedTuple

import numpy as np

from itcore.monitoring.detector import Detector, Diagnostic
from itnet.runtime.table import iter_row_blocks


class Outputs(NamedTuple):
    """The arrays that `Detector.check_rows` fills, which documents their shapes."""

    values: np.ndarray
    measures: np.ndarray
    flags: np.ndarray
    scores: np.ndarray

    def select_rows(self, rows: Any) -> Outputs:
        return Outputs(self.values[:, rows], self.measures[:, rows], self.flags[rows], self.scores[rows])


class EventRecord(NamedTuple):
    """An event as `itcore.monitoring.events` describes it: by column index, with ticks for times."""

    sensors: tuple[int, ...]
    kind: str
    start_row: int
    end_row: int
    start_tick: int
    end_tick: int
    size: float
    severity: float
    reason: int
    is_ongoing: bool


class DetectorPass(NamedTuple):
    outputs: Outputs
    diagnostics: np.ndarray  # (n_diagnostics, n_rows, n_sensors + 1): see Diagnostic
    events: list[EventRecord]


def allocate_outputs(X: np.ndarray) -> Outputs:
    n_rows, n_sensors = X.shape
    values, measures = np.empty((2, n_rows, n_sensors), X.dtype), np.empty((2, n_rows, n_sensors), np.float32)
    return Outputs(values, measures, np.empty((n_rows, n_sensors + 1), np.uint8), np.empty(n_rows))


def check_blocks(
    detector: Detector,
    X: np.ndarray,
    stamps: np.ndarray | None,
    diagnostics: np.ndarray | None = None,
    mask: np.ndarray | None = None,
) -> Outputs:
    outputs = allocate_outputs(X)
    for block in iter_row_blocks(*X.shape):  # so that Ctrl-C is heard
        detector.check_rows(X, stamps, *outputs, block.start, block.stop, diagnostics, mask)
    return outputs


def collect_events(detector: Detector) -> list[EventRecord]:
    """Return the events of a detector that began as a new stream, ended or not, in order of their start."""
    ended = [event for event in map(EventRecord._make, detector.tracker.updates) if not event.is_ongoing]
    ongoing = list(map(EventRecord._make, detector.tracker.list_open_events()))
    return sorted(ended + ongoing, key=lambda event: event.start_row)


def compute_diagnostics(
    detector: Detector, X: np.ndarray, stamps: np.ndarray | None, last: Diagnostic, mask: np.ndarray | None = None
) -> np.ndarray:
    """Run a new `detector` over `X`, and return only its diagnostics up to `last`."""
    (n_rows, n_sensors), mask = X.shape, None if mask is None else mask.view(np.uint8)
    diagnostics = np.empty((last + 1, n_rows, n_sensors + 1), np.float32)
    flags, scores = np.empty((n_rows, n_sensors + 1), np.uint8), np.empty(n_rows)
    for block in iter_row_blocks(n_rows, n_sensors):
        detector.check_rows(X, stamps, None, None, flags, scores, block.start, block.stop, diagnostics, mask)
    return diagnostics
