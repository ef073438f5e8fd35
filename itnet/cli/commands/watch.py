"""``itnet watch``: answer each row on standard input with one line of JSON."""

import json
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from itnet.cli import console
from itnet.cli.loading import SENSOR_FAULT_KINDS, get_column_labels, load_model
from itnet.cli.repair_options import apply_repair_options
from itnet.io.compression import decode_chunks
from itnet.io.messages import format_count
from itnet.io.options import ReadOptions
from itnet.io.paths import check_outputs
from itnet.io.stream import InvalidLineError, StreamReader, StreamRecord, split_lines
from itnet.runtime import Status
from itnet.runtime.monitoring.monitor import Monitor

SAVE_INTERVAL_SECONDS = 30.0
_READ_BYTES = 1 << 19
_STATUS_NAMES = {status.value: status.name.lower() for status in Status}

type Response = dict[str, Any]


def run_watch(args: Namespace) -> int:
    check_outputs([args.model], [args.state])
    monitor = load_model(args.model, Monitor)
    names = get_column_labels(monitor.columns)
    monitor = apply_repair_options(monitor, args, names)
    options = ReadOptions.from_arguments(args)
    reader = StreamReader(monitor.columns.names, monitor.columns.count, options)
    stream = monitor.stream(resume=args.state if args.state and args.state.exists() else None)
    checker = _BlockChecker(stream, names, args.events_only)
    # read1 returns what has arrived without waiting for more. An undecodable byte invalidates only its own line.
    chunks = iter(partial(sys.stdin.buffer.read1, _READ_BYTES), b"")  # type: ignore[union-attr]
    texts, _ = decode_chunks(chunks, options.encoding, "replace")
    line_count = error_count = 0
    with _save_periodically(checker, args.state):
        for lines in split_lines(texts):
            error_count += _answer_lines(lines, line_count + 1, reader, checker)
            line_count += len(lines)
    if error_count:
        raise ValueError(f"{format_count(error_count, 'line')} of standard input could not be read")
    if not checker.row_count:
        raise ValueError("standard input contained no rows of the model's sensors")
    return console.EXIT_FAULTS_FOUND if args.fail_on_fault and checker.found_fault else console.EXIT_OK


def _answer_lines(lines: list[str], first_line: int, reader: StreamReader, checker: _BlockChecker) -> int:
    """Write and flush the responses to `lines`; return how many are errors."""
    records: dict[int, StreamRecord] = {}
    responses: list[Response] = []
    fatal_message = None
    for line_number, line in enumerate(lines, first_line):
        try:
            if record := reader.parse_line(line):
                records[line_number] = record
        except InvalidLineError as error:
            responses.append({"line": line_number, "error": str(error)})
        except ValueError as error:
            fatal_message = f"standard input, line {line_number:,}: {error}"
            break
    for _, line_numbers in groupby(records, key=lambda line_number: records[line_number].time is None):
        responses += checker.check_records({line_number: records[line_number] for line_number in line_numbers})
    responses.sort(key=lambda response: response["line"])
    sys.stdout.write("".join([json.dumps(response) + "\n" for response in responses]))
    sys.stdout.flush()
    if fatal_message:
        raise ValueError(fatal_message)
    return sum("error" in response for response in responses)


class _BlockChecker:
    """Checks the rows that have arrived together in one call, with the results that they would get one by one."""

    def __init__(self, stream: Any, names: list[str], events_only: bool) -> None:
        self._stream, self._names, self._events_only = stream, names, events_only
        self._lock = threading.Lock()
        self.row_count = self._saved_row_count = 0
        self.found_fault = False

    def check_records(self, records: dict[int, StreamRecord]) -> list[Response]:
        """Return the responses to `records`, by line number; either all or none of them have a time."""
        values = np.array([record.values for record in records.values()])
        ticks = [record.time for record in records.values()]
        times = None if ticks[0] is None else np.array(ticks, np.int64).view("datetime64[us]")
        try:
            with self._lock:
                findings = self._stream.check(values, times)
                self.row_count += len(records)
        except ValueError as error:
            # The stream is unchanged, so the rows can be retried singly to find the invalid ones.
            if len(records) == 1:
                return [{"line": line, "error": str(error)} for line in records]
            return [*self.check_records({line: record}) for line, record in records.items()]
        self.found_fault |= any(event.kind in SENSOR_FAULT_KINDS for event in findings.events)
        return self._make_responses(records, findings) if findings.events or not self._events_only else []

    def _make_responses(self, records: dict[int, StreamRecord], findings: Any) -> list[Response]:
        per_row = (findings.status.tolist(), findings.alarm.tolist(), findings.score.tolist(), findings.limit.tolist())
        responses: list[Response] = [
            {
                "line": line,
                "time": record.time_text,
                "status": _STATUS_NAMES[status],
                "alarm": alarm,
                "score": console.to_json_number(round(score, 3)),
                "limit": console.to_json_number(round(limit, 3)),
                "faulty": [],
                "missing": [],
                "rectified": {},
                "events": [],
            }
            for (line, record), status, alarm, score, limit in zip(records.items(), *per_row, strict=True)
        ]
        for key in ("faulty", "missing"):
            for row, column in np.argwhere(getattr(findings, key)).tolist():
                responses[row][key].append(self._names[column])
        unfillable: list[Sequence[int]] = [record.unfillable for record in records.values()]
        changed = findings.changed
        for (row, column), value in zip(np.argwhere(changed).tolist(), findings.rectified[changed].tolist()):
            if column not in unfillable[row]:
                responses[row]["rectified"][self._names[column]] = console.to_json_number(value)
        for row, event in zip(findings.event_rows, findings.events, strict=True):
            sensors = [self._names[key] if isinstance(key, int) else key for key in event.sensors]
            responses[row]["events"].append(event.to_dict() | {"sensors": sensors})
        return [response for response in responses if response["events"] or not self._events_only]

    def save_state(self, path: Path) -> None:
        """Save the stream if it has checked rows since the last call. Any thread may call this."""
        with self._lock:
            if self.row_count > self._saved_row_count:
                self._stream.save(path)
                self._saved_row_count = self.row_count


@contextmanager
def _save_periodically(checker: _BlockChecker, path: Path | None) -> Iterator[None]:
    """Save from a thread, since the main one may wait for input indefinitely, and once more on exit."""
    if path is None:
        yield
        return
    stop = threading.Event()

    def save_until_stopped() -> None:
        while not stop.wait(SAVE_INTERVAL_SECONDS):
            try:
                checker.save_state(path)
            except OSError as error:
                console.print_diagnostic(f"itnet: warning: cannot save {path}: {error}")

    thread = threading.Thread(target=save_until_stopped, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        checker.save_state(path)
