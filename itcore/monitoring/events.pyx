"""Stage 5: merges flagged rows into events.

Slots 0 to n hold the sensors' faults, n to 2n their missing values, and the last two a process event and a stale model.
Evidence is in multiples of the alarm threshold.
"""

cimport cython
from libc.math cimport NAN, copysign, fabs, log, sqrt
from libc.stdint cimport INT64_MAX, int64_t
from libc.string cimport memset

from itcore.monitoring.records cimport create_records, get_address

import numpy as np

cdef double CLEAR_EVIDENCE = 1.5  # one such row makes an event; weaker evidence must last for MIN_WEAK_ROWS
cdef int64_t MIN_WEAK_ROWS = 12
cdef int64_t MIN_MISSING_ROWS = 3
cdef int64_t MAX_PAUSE = 30

cdef OpenEvent example_event
cdef object EVENT = np.asarray(<OpenEvent[:1]>&example_event).dtype


@cython.final
cdef class EventTracker:
    """`updates` collects a description of each event when it is announced, and again when it ends.

    `update_rows` holds the row on which each happened.
    """

    def __init__(self, Py_ssize_t n_sensors):
        self.n_sensors, self.updates, self.update_rows = n_sensors, [], []
        self.state = create_records(EVENT, 2 * n_sensors + 2, {})
        self.events = <OpenEvent*>get_address(self.state)
        self.open_slots = np.empty(len(self.state), np.intp)

    def reload_state(self):
        """Continue from a `state` that the caller has overwritten."""
        cdef Py_ssize_t slot
        self.n_open, self.updates, self.update_rows = 0, [], []
        for slot in range(len(self.state)):
            if self.events[slot].n_rows > 0:
                self.open_slots[self.n_open] = slot
                self.n_open += 1
                self.events[slot].other_sensor = min(max(self.events[slot].other_sensor, -1), self.n_sensors - 1)
            else:
                memset(self.events + slot, 0, sizeof(OpenEvent))

    def list_open_events(self):
        cdef Py_ssize_t slot
        return [self.describe_event(slot, True) for slot in range(len(self.state)) if self.events[slot].is_announced]

    cdef OpenEvent* extend_event(self, Py_ssize_t slot, Timestamp now, double evidence) noexcept nogil:
        cdef OpenEvent* event = self.events + slot
        if event.n_rows == 0:
            event.start_row, event.start_tick, event.other_sensor = now.row, now.tick, -1
            self.open_slots[self.n_open] = slot
            self.n_open += 1
        event.end_row, event.end_tick = now.row, now.tick
        event.n_rows += event.n_rows < INT64_MAX
        event.max_evidence = max(event.max_evidence, evidence)
        event.severity += log(evidence) if evidence > 1 else 0
        return event

    cdef void record_missing(self, Py_ssize_t sensor, Timestamp now) noexcept nogil:
        self.extend_event(self.n_sensors + sensor, now, 0)

    cdef void record_fault(self, Py_ssize_t sensor, Timestamp now, const Timestamp* frozen_since, int reason,
                           double error, double evidence, Py_ssize_t rival) noexcept nogil:
        cdef OpenEvent* event
        cdef double age
        if reason == AMBIGUOUS and self.events[rival].n_rows and not self.events[sensor].n_rows:
            # Whichever of the two leads in this row, it is one event.
            sensor, rival, error = rival, sensor, self.events[rival].sum_error / self.events[rival].n_rows
        event = self.extend_event(sensor, now, evidence)
        age = now.row - event.start_row
        if frozen_since != NULL:
            # A freeze began when the reading stopped moving, unless it is the end of a longer fault.
            if event.n_frozen_rows == 0 and frozen_since.row < event.start_row:
                event.start_row, event.start_tick = frozen_since.row, frozen_since.tick
            event.n_frozen_rows += 1
        if reason == CONFIRMED:
            event.n_repaired_rows += 1
        elif reason != UNCONFIRMED or event.reason == CONFIRMED:
            event.reason, event.other_sensor = reason, rival
        event.sum_error += error
        event.sum_error_squared += error * error
        event.sum_error_by_age += error * age
        event.sum_age += age
        event.sum_age_squared += age * age

    cdef void record_process(self, Timestamp now, bint is_stale, double evidence, Py_ssize_t leader) noexcept nogil:
        cdef OpenEvent* event = self.extend_event(2 * self.n_sensors + is_stale, now, evidence)
        if evidence >= event.max_evidence:
            event.other_sensor = leader

    cdef int end_row(self, int64_t row, bint is_time_ordered) except -1 nogil:
        cdef Py_ssize_t k, slot, n_open = self.n_open
        cdef OpenEvent* event
        cdef bint is_missing
        cdef int64_t max_pause
        self.n_open = 0
        for k in range(n_open):
            slot = self.open_slots[k]
            event = self.events + slot
            is_missing = self.n_sensors <= slot < 2 * self.n_sensors
            max_pause = min(3 * min(event.n_rows, MAX_PAUSE), MAX_PAUSE) if is_time_ordered and not is_missing else 0
            if row - event.end_row > max_pause:
                if event.is_announced:
                    with gil:
                        self.announce_event(slot, False, row)
                memset(event, 0, sizeof(OpenEvent))
                continue
            self.open_slots[self.n_open] = slot
            self.n_open += 1
            if not event.is_announced and (event.n_rows >= (MIN_MISSING_ROWS if is_missing else MIN_WEAK_ROWS)
                                           or event.max_evidence >= CLEAR_EVIDENCE or event.n_frozen_rows):
                event.is_announced = True
                with gil:
                    self.announce_event(slot, True, row)
        return 0

    cdef void announce_event(self, Py_ssize_t slot, bint is_ongoing, int64_t row):
        self.updates.append(self.describe_event(slot, is_ongoing))
        self.update_rows.append(row)

    cdef tuple describe_event(self, Py_ssize_t slot, bint is_ongoing):
        """Return (sensors, kind, start row, end row, start tick, end tick, size, severity, reason, is_ongoing)."""
        cdef OpenEvent event = self.events[slot]
        cdef double size = NAN, rise, n_rows = event.n_rows, span = event.end_row - event.start_row
        cdef int reason = CONFIRMED
        if slot >= 2 * self.n_sensors:
            sensors = [event.other_sensor] if event.other_sensor >= 0 else []
            kind = "stale" if slot % 2 else "process"
        elif slot >= self.n_sensors:
            sensors, kind = [slot - self.n_sensors], "missing"
        else:
            if 4 * event.n_repaired_rows <= event.n_rows:  # the rows before a fault is confirmed are not repaired
                reason = min(max(event.reason, <int64_t>UNCONFIRMED), <int64_t>UNMOVED)
            sensors = [slot, event.other_sensor] if reason == AMBIGUOUS and event.other_sensor >= 0 else [slot]
            size = event.sum_error / n_rows
            kind = "frozen" if event.n_frozen_rows else "spike" if event.n_rows <= MAX_SPIKE_LENGTH else "bias"
            if kind == "bias" and size * size < 0.25 * event.sum_error_squared / n_rows:  # noise: a run of spikes
                kind, size = "spike", copysign(sqrt(event.sum_error_squared / n_rows), size)
            if kind == "bias" and event.n_rows >= 2 * MIN_WEAK_ROWS:
                rise = span * (event.sum_error_by_age - event.sum_age * size) / (
                    event.sum_age_squared - event.sum_age * event.sum_age / n_rows)
                if rise * size > 0 and fabs(rise) > 0.6 * fabs(size):
                    kind, size = "drift", size + rise * (1 - event.sum_age / n_rows / span)
        return (tuple(sensors), kind, event.start_row, event.end_row, event.start_tick, event.end_tick, size,
                event.severity + log(max(event.max_evidence, 1.0)) * MIN_WEAK_ROWS, reason, is_ongoing)
