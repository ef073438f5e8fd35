"""Render the report's figures with itnet.plot, as SVG."""

import base64
from dataclasses import dataclass

import numpy as np

from itnet.cli.review import CheckSummary, LabeledEvent, SensorSummary
from itnet.plot import chart
from itnet.plot.chart import Axis, Chart
from itnet.plot.model import create_fit_quality_chart, create_latent_chart
from itnet.plot.overview import create_timeline_chart
from itnet.plot.series import create_control_chart, create_sensor_chart
from itnet.plot.svg import render_svg

_PAGE_WIDTH = 10.0
_MAX_LANES = 14
_MAX_FIT_SENSORS = 12
_INCHES_PER_CHARACTER = 0.08


@dataclass(frozen=True)
class ReportFigures:
    """Each figure as a data URI."""

    timeline: str | None
    repairs: list[str]
    # For each charted sensor: its worst event, and its whole record.
    sensors: list[tuple[str, str]]
    control_chart: str
    latent_map: str
    fit_quality: str


def render_figures(
    summary: CheckSummary, charted_sensors: list[SensorSummary], repairs: list[LabeledEvent]
) -> ReportFigures:
    findings, names, times = summary.findings, summary.table.names, summary.table.ordered_times
    labels_width = 0.2 + _INCHES_PER_CHARACTER * min(24, max(13, *map(len, names)))
    n_lanes = min(_MAX_LANES, len({labeled_event.subject for labeled_event in summary.labeled_events}))
    timeline = create_timeline_chart(findings, _MAX_LANES, times, names)
    fit_quality = create_fit_quality_chart(summary.monitor, _sample_valid_readings(summary), _MAX_FIT_SENSORS, names)

    def render_sensor(sensor: SensorSummary) -> tuple[str, str]:
        rows = _get_context_rows(sensor.faults[0])
        event = create_sensor_chart(findings, summary.values, sensor.name, rows, False, times, names)
        record = create_sensor_chart(findings, summary.values, sensor.name, None, True, times, names)
        return _encode_svg(render_svg(event, 5.8, 2.1)), _encode_svg(render_svg(record, 4.2, 2.1, has_legend=False))

    return ReportFigures(
        _encode_svg(render_svg(timeline, _PAGE_WIDTH, 0.9 + 0.22 * n_lanes, labels_width)) if n_lanes else None,
        [_encode_svg(render_svg(_create_repair_chart(summary, repair), 5, 2.1)) for repair in repairs],
        [render_sensor(sensor) for sensor in charted_sensors],
        _encode_svg(render_svg(create_control_chart(findings, times), _PAGE_WIDTH, 2.4)),
        _encode_svg(render_svg(create_latent_chart(findings), 5, 3.6)),
        _encode_svg(render_svg(fit_quality, 5, 3.6, labels_width)),
    )


def _create_repair_chart(summary: CheckSummary, repair: LabeledEvent) -> Chart:
    """Chart the sensor's values in the input and in the cleaned table, around one event."""
    margin, column = max(30, repair.n_rows // 3), repair.columns[0]
    rows = slice(max(0, repair.rows.start - margin), repair.rows.stop + margin)
    x_axis, x = chart.create_time_axis(summary.values, summary.table.ordered_times, rows)
    before = chart.create_line(x, summary.values[rows, column], colour=chart.RED, label="before")
    after = chart.create_line(x, summary.cleaned[rows, column], colour=chart.BLUE, width=1.1, label="after")
    return Chart(x_axis, Axis(chart.format_label(repair.sensors[0], 24)), [before, after])


def _get_context_rows(labeled_event: LabeledEvent) -> slice:
    """Return an event's rows with a margin; except for a drift, only its first 300 rows."""
    event = labeled_event.event
    length = labeled_event.n_rows if event.kind == "drift" else min(labeled_event.n_rows, 300)
    margin = max(30, length // 2)
    return slice(max(0, event.start_row - margin), event.start_row + length + margin)


def _sample_valid_readings(summary: CheckSummary, n_rows: int = 5_000) -> np.ndarray:
    """Return a random sample of rows, with faulty readings set to NaN."""
    rows = np.random.default_rng(0).permutation(len(summary.values))[:n_rows]
    return np.where(summary.findings.faulty[rows], np.nan, summary.values[rows])


def _encode_svg(document: str) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(document.encode()).decode()
