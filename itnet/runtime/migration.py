"""Translates the objects of a format-1 file into today's classes and fields."""

from typing import Any

from itnet.runtime.monitoring.migration import migrate_monitor, migrate_stream_state

# Format-1 class name -> (class name, {format-1 field name: field name}). What is not listed is unchanged.
RENAMES: dict[str, tuple[str, dict[str, str]]] = {
    "Coding": ("DataTransform", {"gain": "inverse_scale", "logged": "is_logarithmic", "stretch": "sqrt_output_weight"}),
    "Emulator": ("Emulator", {"coding": "data_transform", "flat": "is_1d_output", "single": "is_float32"}),
    "Excursions": ("TailModel", {"spread": "std"}),
    "Expansion": (
        "KernelExpansion",
        {"first": "first_target", "gaussian": "is_squared_exponential", "reach": "inverse_length_scale"},
    ),
    "Mixtures": ("Mixtures", {"starts": "offsets"}),
    "NoiseModel": (
        "NoiseModel",
        {"varying": "non_constant_columns", "panels": "sensor_groups", "surface": "latent_model"},
    ),
    "OutputLayer": ("OutputLayer", {"leftover": "noise_variance", "gain": "inverse_scale"}),
    "Panel": ("SensorGroup", {"screen": "outlier_filter", "warps": "asinh_parameters", "excursions": "tail_model"}),
    "Screen": ("OutlierFilter", {"limit": "threshold"}),
    "Surface": ("LatentModel", {"units": "scaling"}),
}


def migrate_object(class_name: str, fields: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """Return the class name and fields of a format-1 object, whose own parts are already migrated.

    A part of a monitor that has no class today gets the name None, and stays a dict for `migrate_monitor`.
    """
    match class_name:
        case "Views" | "Limits" | "Rules":
            return None, fields
        case "Monitor":
            return class_name, migrate_monitor(**fields)
        case "StreamState":
            return class_name, migrate_stream_state(**fields)
    new_name, field_names = RENAMES.get(class_name, (class_name, {}))
    return new_name, {field_names.get(name, name): value for name, value in fields.items()}
