"""Translates a format-1 monitor and stream, which had another detector, into today's."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from itcore.monitoring.events import Reason
from itcore.monitoring.scan import Signature
from itnet.runtime.monitoring.control_chart import ControlChart
from itnet.runtime.monitoring.model import (
    CONSTANT,
    MEASUREMENT,
    Calibration,
    DetectorModel,
    RowModel,
    SensorProfiles,
    Settings,
)
from itnet.runtime.table import Columns
from itnet.runtime.temporal.autoregression import Autoregression

MAX_REPEATED_ROWS = 7
# The C struct of a format-1 event. The fields that today's struct also has carry its names.
_EVENT_COUNTS = "start_row start_tick end_row end_tick n_rows n_frozen_rows n_ambiguous_rows n_no_redundancy_rows"
_EVENT_SUMS = "max_evidence severity sum_error_squared sum_error sum_error_by_age sum_age sum_age_squared"
EVENT_DTYPE = np.dtype(
    [(name, "i8") for name in f"{_EVENT_COUNTS} other_sensor is_announced".split()]
    + [(name, "f8") for name in _EVENT_SUMS.split()]
)


def migrate_monitor(
    columns: Columns,
    chart: ControlChart,
    views: dict[str, Any],
    limits: dict[str, Any],
    rules: dict[str, Any],
    redundancy: np.ndarray,
    longest_step: float,
) -> dict[str, Any]:
    """The row model is unchanged, and the model of steps is a diagonal autoregression of one lag."""
    n_sensors, persistence, angles = columns.count, views["persistence"], chart.reducer.angles
    lags = np.arange(1, 1 + persistence.any())
    coefficients = np.diag(persistence)[None][: len(lags)]
    max_run_length, *_, rest_ceiling, saturation_floor = rules["flat_lines"]
    is_linear = rules["periods"] == 0
    profiles = SensorProfiles(
        scaling=rules["scaling"],
        roles=tuple(np.where(chart.reducer.net.non_constant[:n_sensors], MEASUREMENT, CONSTANT).tolist()),
        angles=angles,
        angle_groups=np.zeros(len(angles), np.int64),
        usual_deviation=rules["usual_deviation"],
        usual_range=np.array([rest_ceiling, saturation_floor]),
        bounds=rules["bounds"],
        rest_values=np.where(np.isfinite(rules["bounds"]) & is_linear, rules["bounds"], np.nan),
        error_constant=np.full(n_sensors, np.nan),
        resolution=np.zeros(n_sensors),
        step_range=np.outer([1e-3, 1], rules["scaling"].scale),
        max_run_length=max_run_length,
        max_repeated_rows=MAX_REPEATED_ROWS,
    )
    static, jump, level = limits["sensors"] * limits["score"]
    usual, limit = limits["spreads"]
    level_variance = views["level_variance"]
    calibration = Calibration(
        variances=np.outer([1, 0, 1, 0], np.ones(n_sensors)),
        is_memoryless=np.full(n_sensors, not len(lags)),
        thresholds=np.array([static, level * np.sqrt(level_variance), jump]),
        static_std=np.sqrt(np.maximum(1 - redundancy, 1e-6)) * np.maximum(rules["usual_deviation"], 1e-3),
        persistence=np.clip(level_variance, 0, 0.999),
        decay_exponent=1 - level_variance,
        precedents=np.zeros((n_sensors, Signature.N_SIGNATURES)),
        usual_distances=np.maximum(usual[[0, 2]] ** 3, 1e-3),
        distance_thresholds=np.array([usual, usual + limits["score"] * (limit - usual)]),
    )
    unlimited = np.full((2, n_sensors), [[-np.inf], [np.inf]])
    counts = rules["most_faults"], rules["stale_after"], rules["time_ordered"]
    detector_model = DetectorModel(
        profiles,
        RowModel(*(views[name] for name in ("input_weights", "output_weights", "encoder", "codebook", "precision"))),
        Autoregression(lags, coefficients, views["drift"], views["step_precision"]),
        calibration,
        Settings("confirmed", np.zeros(n_sensors, bool), unlimited, *counts),
    )
    return {
        "columns": columns,
        "chart": chart,
        "detector_model": detector_model,
        "redundancy": redundancy,
        "longest_step": longest_step,
        "fingerprint": zlib.crc32(views["precision"].tobytes() + limits["sensors"].tobytes()),
    }


def migrate_stream_state(arrays: Sequence[np.ndarray], **fields: Any) -> dict[str, Any]:
    """Keep the position, the open events and the constant runs. The running statistics start again."""
    position, _, runs, event_words, fault_words, process_words = arrays
    n_sensors, events = runs.shape[1], event_words.reshape(-1).view(EVENT_DTYPE)
    run_starts = runs[2:].reshape(-1).view(np.int64).reshape(n_sensors, -1)
    is_ambiguous = 2 * events["n_ambiguous_rows"] > events["n_rows"]
    has_no_redundancy = 2 * events["n_no_redundancy_rows"] > events["n_rows"]
    reasons = np.select([is_ambiguous, has_no_redundancy], [Reason.AMBIGUOUS, Reason.NO_REDUNDANCY], Reason.CONFIRMED)
    is_open = fault_words.reshape(-1).view(np.int64).reshape(n_sensors, -1)[:, 0] > 0
    shared = set(EVENT_DTYPE.names or ()) - {"n_ambiguous_rows", "n_no_redundancy_rows"}
    state = {f"events.{name}": events[name] for name in sorted(shared)} | {
        "events.reason": reasons,
        "events.n_repaired_rows": events["n_rows"] * (reasons == Reason.CONFIRMED),
        "plant.row": position[:1],
        "plant.tick": position[1:],
        "plant.n_process_rows": process_words.reshape(-1).view(np.int64)[1:2],
        "runs.value": np.nan_to_num(runs[0], nan=np.inf),
        "runs.length": runs[1].astype(np.int64) + 1,
        "runs.start": run_starts[:, :2],
        "runs.is_abrupt": events["n_frozen_rows"][:n_sensors] > 0,
        "faults.is_open": is_open,
        "faults.is_abrupt": is_open,
        "faults.start_row": events["start_row"][:n_sensors],
        "faults.rival": np.where(is_ambiguous, events["other_sensor"], -1)[:n_sensors],
    }
    return fields | {"array_names": tuple(state), "arrays": tuple(state.values())}
