"""Describe each sensor of a monitor, using only the runtime."""

from typing import Any

from itnet.cli.console import align_columns, to_json_number
from itnet.runtime.monitoring.monitor import Monitor


def describe_sensors(monitor: Monitor, names: list[str]) -> list[dict[str, Any]]:
    """Return each sensor's role, detection limit and settings, JSON-serializable. None means unlimited."""
    settings = monitor.detector_model.settings
    return [
        {
            "name": name,
            "role": monitor.roles[column],
            "detection_limit": to_json_number(float(f"{monitor.detection_limits[column]:.3g}")),
            "protected": bool(settings.is_protected[column]),
            "valid_range": [to_json_number(limit) for limit in settings.valid_ranges[:, column].tolist()],
        }
        for column, name in enumerate(names)
    ]


def format_sensor_row(sensor: dict[str, Any]) -> tuple[str, str, str, str]:
    """Return the name, role, detection limit and settings of one item of `describe_sensors`, as text."""
    settings = ["protected"] if sensor["protected"] else []
    if sensor["valid_range"] != [None, None]:
        settings.append("valid range " + ":".join("" if x is None else f"{x:g}" for x in sensor["valid_range"]))
    limit = sensor["detection_limit"]
    return sensor["name"], sensor["role"], "not checked" if limit is None else f"{limit:g}", ", ".join(settings)


def format_sensor_table(sensors: list[dict[str, Any]]) -> list[str]:
    return align_columns([("sensor", "role", "detection limit", ""), *map(format_sensor_row, sensors)])
