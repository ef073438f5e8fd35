"""``itnet clean``: check a table, and write its repaired copy, its events and its report."""

from argparse import Namespace
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from itnet.cli import console, models
from itnet.cli.decisions import SENSOR_SEPARATOR, apply_decisions, read_decisions
from itnet.cli.loading import load_model
from itnet.cli.repair_options import apply_repair_options
from itnet.cli.review import KEEP, REPAIR, CheckSummary
from itnet.io import numbers, writer
from itnet.io.messages import format_count
from itnet.io.paths import check_outputs
from itnet.runtime.monitoring.monitor import Monitor
lazy from itnet.cli.report import write_report

_MAX_LISTED_SENSORS = 12
_MAX_LISTED_EVENTS = 3
_EVENT_SCHEMA = pa.schema(
    [(name, pa.string()) for name in ("sensors", "kind", "start", "end")]
    + [("first_row", pa.int64()), ("last_row", pa.int64()), ("size", pa.float64()), ("severity", pa.float64())]
    + [("ongoing", pa.bool_()), ("note", pa.string()), ("decision", pa.string())]
)


def run_clean(args: Namespace) -> int:
    outputs = {name: getattr(args, name) for name in ("output", "changes", "events", "report", "save_model")}
    outputs = {name: path for name, path in outputs.items() if path}
    check_outputs([args.file, args.model, args.decisions], outputs.values())
    writer.check_format(args.output, source=args.file)
    for path in (args.changes, args.events):
        writer.check_format(path, has_text=True)
    if args.keep_gaps and args.repair == "gaps":
        raise ValueError("--keep-gaps contradicts --repair gaps; --repair none changes nothing")
    decisions = read_decisions(args.decisions, args.encoding) if args.decisions else []
    monitor = None
    if args.model:
        models.check_no_fit_options(args)
        monitor = load_model(args.model, Monitor)

    with console.show_progress(args, 3 + (not monitor) + bool(args.report)) as start_step:
        start_step("reading")
        table = models.read_input(args.file, args, monitor and monitor.columns)
        console.print_notes(args, table.format_summary())
        estimator = None
        if not monitor:
            start_step("fitting")
            estimator = models.fit_estimator(table, args, "monitor")
            monitor = estimator.model_
        monitor = apply_repair_options(monitor, args, monitor.columns.names or table.names)
        if args.save_model:
            models.save_model(estimator, args.save_model)
        start_step("checking")
        summary = CheckSummary.from_table(table, monitor, args.keep_gaps, args.threads or 0, args.seed or 0)
        if decisions:
            summary = apply_decisions(summary, decisions)
        start_step("writing")
        _write_tables(args, summary)
        if args.report:
            start_step("drawing")
            write_report(args.report, summary, args.model)

    written = {name: str(path) for name, path in outputs.items()}
    result = {"input": table.to_dict(), **summary.totals, "written": written}
    if args.json:
        result["sensors"] = [sensor.to_dict() for sensor in summary.sensor_summaries]
        result["events"] = [event.to_dict() for event in summary.labeled_events]
    console.print_result(args, result, _format_summary(args, summary, written))
    return console.EXIT_FAULTS_FOUND if args.fail_on_fault and summary.faulty_sensors else console.EXIT_OK


def _write_tables(args: Namespace, summary: CheckSummary) -> None:
    table = summary.table
    if args.output or args.changes:
        changed, cleaned = map(table.restore_file_order, (summary.changed, summary.cleaned))
        changed_rows = [np.flatnonzero(column) for column in np.ascontiguousarray(changed.T)]
        repairs = [
            writer.Repair(rows, numbers.round_to_resolution(cleaned[rows, sensor], table.values[:, sensor]))
            for sensor, rows in enumerate(changed_rows)
        ]
        if args.output:
            writer.write_cleaned(args.output, table, repairs)
        if args.changes:
            writer.write_changes(args.changes, table, repairs)
    if args.events:
        records = [
            event.to_dict() | {"sensors": SENSOR_SEPARATOR.join(event.sensors)} for event in summary.labeled_events
        ]
        writer.write_table(args.events, pa.Table.from_pylist(records, _EVENT_SCHEMA), table)


def _format_summary(args: Namespace, summary: CheckSummary, written: dict[str, str]) -> Iterator[str]:
    yield summary.headline
    yield from _format_faults(summary, REPAIR, "repaired" if args.output else "-o would repair")
    yield from _format_faults(summary, KEEP, "flagged only")
    if summary.process_events:
        event_count = format_count(len(summary.process_events), "plant-wide event")
        yield f"{event_count}, which no few sensors explain, left as measured:"
        for event in summary.process_events[:_MAX_LISTED_EVENTS]:
            exception = f" (except {event.sensors[0]}, repaired)" if event.decision == REPAIR else ""
            yield f"  the plant {event.describe()}{exception}"
    totals = summary.totals
    filled = f"{totals['filled']:,} of {format_count(totals['gaps'], 'gap')}"
    repaired = f"{totals['repaired']:,} of {format_count(totals['faulty'], 'flagged reading')}"
    if totals["gaps"]:
        yield (
            f"Filled {filled}, and repaired {repaired}."
            if args.output
            else f"-o would fill {filled}, and repair {repaired}."
        )
    elif totals["faulty"]:
        yield f"{'Repaired' if args.output else '-o would repair'} {repaired}."
    if not summary.table.is_grid and (cell_count := np.count_nonzero(summary.table.unfillable_mask)):
        yield f"Not filled without --na-values: status words or possible sentinels ({cell_count:,})"
    if totals["left_empty"]:
        yield f"Left empty, with no reliable estimate: {summary.format_left_empty()}"
    if written:
        yield f"Wrote {', '.join(written.values())}"


def _format_faults(summary: CheckSummary, decision: str, heading: str) -> Iterator[str]:
    """Yield a table of the sensors that have faults with this `decision`, worst first."""
    rows = []
    for sensor in summary.faulty_sensors:
        if faults := [fault for fault in sensor.faults if fault.decision == decision]:
            reading_count = sensor.n_repaired if decision == REPAIR else sensor.n_faulty - sensor.n_repaired
            row = sensor.name, f"{reading_count:,}", f"{len(faults):,}", faults[0].describe(sensor.name)
            rows.append((faults[0].rank, row))
    rows.sort(key=lambda item: item[0])
    if rows:
        header = heading, "readings", "events", "worst event"
        yield from console.align_columns([header, *(row for _, row in rows[:_MAX_LISTED_SENSORS])])
    if omitted_rows := rows[_MAX_LISTED_SENSORS:]:
        yield f"  and {format_count(len(omitted_rows), 'more sensor')} with lesser faults; --events lists everything"
