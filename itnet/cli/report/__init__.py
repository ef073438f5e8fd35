"""Write the report as one self-contained HTML page."""

from pathlib import Path

import jinja2
import numpy as np

from itnet import __version__
from itnet.cli.report import figures
from itnet.cli.review import KEEP, REPAIR, CheckSummary, LabeledEvent, SensorSummary
from itnet.cli.sensor_roles import describe_sensors, format_sensor_row
from itnet.io.messages import format_count, format_list
from itnet.io.paths import attribute_errors_to
from itnet.io.timestamps import format_timestamps
from itnet.runtime.atomic import replace_atomically

# Maximum item counts, which bound the size of the page.
_DISPLAY_LIMITS = {"headlines": 6, "repairs": 4, "charts": 6, "events": 15, "tiles": 120}
# A sensor with at least this fraction of faulty, or of missing, readings is highlighted.
_MIN_FAULTY_FRACTION = 0.01
_MIN_MISSING_FRACTION = 0.05
_MIN_REDUNDANCY = 0.1


def write_report(path: Path, summary: CheckSummary, model_path: Path | None = None) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": "{:,}".format,
        "percent": _format_percent,
        "format_count": format_count,
        "format_list": format_list,
    }
    table = summary.table
    # Chart the first sensor of every group before the remaining sensors.
    charted_sensors = [
        *(group[0] for group in summary.fault_groups),
        *(sensor for group in summary.fault_groups for sensor in group[1:]),
    ]
    charted_sensors = charted_sensors[: _DISPLAY_LIMITS["charts"]]
    repairs = _find_largest_repairs(summary)
    page = environment.get_template("page.html").render(
        summary=summary,
        table=table,
        period=format_timestamps(table.times.local[table.time_order][[0, -1]]) if table.times else None,
        model_path=model_path,
        statuses={sensor.name: _classify_sensor(sensor, len(table.row_indices)) for sensor in summary.sensor_summaries},
        charted_sensors=charted_sensors,
        sensor_rows=[format_sensor_row(sensor) for sensor in describe_sensors(summary.monitor, table.names)],
        largest_repairs=repairs,
        repaired_faults=summary.get_faults(REPAIR),
        flagged_faults=summary.get_faults(KEEP),
        figures=figures.render_figures(summary, charted_sensors, repairs),
        limits=_DISPLAY_LIMITS,
        version=__version__,
    )
    with attribute_errors_to(path), replace_atomically(path) as temporary:
        temporary.write_text(page, encoding="utf-8", errors="replace")


def _find_largest_repairs(summary: CheckSummary) -> list[LabeledEvent]:
    """Return each sensor's largest repair, by decreasing sum of squared changes in units of the sensor's scale."""
    profiles = summary.monitor.detector_model.profiles

    def compute_change(repair: LabeledEvent) -> float:
        column = repair.columns[0]
        cells = repair.rows, column
        changes = (summary.cleaned[cells] - summary.values[cells]) / profiles.scaling.scale[column]
        if period := profiles.periods[column]:
            changes = (changes + period / 2) % period - period / 2
        return float(np.nansum(changes**2))

    largest: dict[int, LabeledEvent] = {}
    for repair in sorted(summary.get_faults(REPAIR), key=compute_change, reverse=True):
        largest.setdefault(repair.columns[0], repair)
    return list(largest.values())[: _DISPLAY_LIMITS["repairs"]]


def _classify_sensor(sensor: SensorSummary, n_rows: int) -> str:
    if sensor.faults:
        return "faulty" if sensor.n_faulty >= _MIN_FAULTY_FRACTION * n_rows else "brief"
    if sensor.n_missing >= _MIN_MISSING_FRACTION * n_rows:
        return "gaps"
    return "healthy" if sensor.redundancy >= _MIN_REDUNDANCY else "unchecked"


def _format_percent(fraction: float) -> str:
    return "<0.1%" if 0 < fraction < 0.0005 else f"{fraction:.1%}"
