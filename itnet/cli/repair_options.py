"""Apply ``--repair``, ``--protect`` and ``--valid-range`` to an estimator or a monitor, using only the runtime."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from itnet.io.columns import select_columns
from itnet.runtime.monitoring.monitor import Monitor

_FLAGS = {"repair": "--repair", "protected_columns": "--protect", "valid_ranges": "--valid-range"}


def set_repair_parameters(estimator: Any, args: Namespace, names: Sequence[str]) -> None:
    """Set the options on an unfitted `estimator` for the columns `names`; raise ValueError if it is not a monitor."""
    for parameter, value in _resolve_parameters(args, names).items():
        if parameter not in estimator.get_params():
            raise ValueError(f"{_FLAGS[parameter]} does not apply to this kind of model")
        estimator.set_params(**{parameter: value})


def apply_repair_options(monitor: Monitor, args: Namespace, names: Sequence[str]) -> Monitor:
    """Return `monitor` with the options added to the settings that it was fitted with."""
    if not (parameters := _resolve_parameters(args, names)):
        return monitor
    settings = monitor.detector_model.settings
    is_protected, valid_ranges = settings.is_protected.copy(), settings.valid_ranges.copy()
    is_protected[parameters.get("protected_columns", [])] = True
    for column, (low, high) in parameters.get("valid_ranges", {}).items():
        valid_ranges[:, column] = low, high
    repair = parameters.get("repair", settings.repair)
    settings = replace(settings, repair=repair, is_protected=is_protected, valid_ranges=valid_ranges)
    return replace(monitor, detector_model=replace(monitor.detector_model, settings=settings))


def _resolve_parameters(args: Namespace, names: Sequence[str]) -> dict[str, Any]:
    """Return the SensorMonitor parameters for the options that were given, with columns as indices."""
    parameters = {
        "repair": getattr(args, "repair", None),
        "protected_columns": select_columns(getattr(args, "protect", None) or (), names, "--protect"),
        "valid_ranges": {
            column: limits
            for pattern, limits in getattr(args, "valid_range", None) or ()
            for column in select_columns([pattern], names, "--valid-range")
        },
    }
    return {parameter: value for parameter, value in parameters.items() if value}
