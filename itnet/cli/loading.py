"""Load and describe model files, using only the runtime."""

from pathlib import Path
from typing import Any

from itnet import runtime
from itnet.cli.console import align_columns
from itnet.io.messages import format_list
from itnet.runtime import modelfile
from itnet.runtime.table import Columns

SENSOR_FAULT_KINDS = ("spike", "bias", "drift", "frozen")
_MODEL_TYPE_NAMES = {
    "Monitor": "a monitor",
    "Reducer": "a net or PCA",
    "Emulator": "a surrogate",
    "TemporalImputer": "a time-series imputer",
}


def describe_model_type(model_type: type) -> str:
    return _MODEL_TYPE_NAMES.get(model_type.__name__, f"a model of kind {model_type.__name__}")


def load_model(path: Path, *model_types: type) -> Any:
    """Load a frozen model; raise ValueError unless it is an instance of one of `model_types`."""
    model = runtime.load(path)
    if not isinstance(model, model_types):
        expected = " or ".join(map(describe_model_type, model_types))
        raise ValueError(f"{path} holds {describe_model_type(type(model))}, but this command needs {expected}")
    return model


def is_model_file(path: Path) -> bool:
    return path.suffix == ".itnet" or modelfile.is_model_archive(path)


def describe_model(model: Any) -> dict[str, Any]:
    """Return JSON-serializable metadata of a frozen model."""
    metadata: dict[str, Any] = {"kind": describe_model_type(type(model)).removeprefix("a ")}
    if isinstance(model, runtime.Emulator):
        return metadata | {
            "inputs": get_column_labels(model.columns),
            "outputs": get_column_labels(model.data_transform.layer.columns, "output"),
            "layers": "-".join(map(str, model.sizes)),
            "nets": len(model.nets),
            "gaussian_processes": len(model.expansions),
        }
    metadata["columns"] = get_column_labels(model.columns)
    if reducer := model if isinstance(model, runtime.Reducer) else getattr(model, "reducer", None):
        metadata |= {"components": reducer.net.n_inputs, "hidden_units": reducer.net.n_hidden}
        metadata["explained_variance"] = round(float(reducer.explained_variance_ratio.sum()), 4)
    return metadata


def format_model_summary(metadata: dict[str, Any]) -> list[str]:
    def format_value(value: Any) -> str:
        return f"{len(value):,}: {format_list(map(str, value), 8)}" if isinstance(value, list) else str(value)

    return align_columns([(name.replace("_", " "), format_value(value)) for name, value in metadata.items()])


def get_column_labels(columns: Columns, noun: str = "column") -> list[str]:
    return list(columns.names or (f"{noun} {index + 1}" for index in range(columns.count)))
