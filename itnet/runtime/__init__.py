"""Frozen models and the model file. All inference lives here, on NumPy and itcore alone.

Names load on first use, so that a host pays only for the kinds of model that it opens.
"""

lazy from itnet.runtime.frozen import Frozen
lazy from itnet.runtime.imputer import Imputer
lazy from itnet.runtime.modelfile import ModelFileError, load
lazy from itnet.runtime.monitoring.monitor import Monitor
lazy from itnet.runtime.monitoring.results import Event, Findings, Status, Verdict
lazy from itnet.runtime.monitoring.stream import Stream
lazy from itnet.runtime.reducer import Reducer
lazy from itnet.runtime.surrogate.emulator import Emulator
lazy from itnet.runtime.surrogate.output_layer import OutputLayer
lazy from itnet.runtime.surrogate.runs import Validation
lazy from itnet.runtime.temporal.imputer import ImputerStream, TemporalImputer

__all__ = [
    "Emulator",
    "Event",
    "Findings",
    "Frozen",
    "Imputer",
    "ImputerStream",
    "ModelFileError",
    "Monitor",
    "OutputLayer",
    "Reducer",
    "Status",
    "Stream",
    "TemporalImputer",
    "Validation",
    "Verdict",
    "load",
]
