"""The base class of every object in a model file."""

import dataclasses
import os
from typing import Any, ClassVar, dataclass_transform

import numpy as np

lazy from itnet.runtime import export


@dataclass_transform(frozen_default=True, eq_default=False)
class Frozen:
    """Subclasses are immutable dataclasses, which the model file stores by class and field name.

    A field is an array, a bool, int, float or str, another Frozen, a `tuple[X, ...]`, or a union of those with None.
    Arrays are copied and made read-only. Derived state belongs in a `cached_property`, which is never saved.

    Examples
    --------
    >>> import itnet
    >>> itnet.MaskedPCA().fit(itnet.datasets.air_heater(100)).save("pca.itnet")
    >>> itnet.runtime.load("pca.itnet").export_c("pca.c", prefix="pca")
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    classes: ClassVar[dict[str, type[Frozen]]] = {}

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
        Frozen.classes[cls.__name__] = cls

    def __post_init__(self) -> None:
        for name, value in self.get_fields().items():
            object.__setattr__(self, name, _freeze_value(value))
        self.validate()

    def validate(self) -> None:
        """Raise ValueError unless the fields are consistent. This runs on loaded data before any kernel reads it."""

    def check_array(self, name: str, *shape: int | None, kind: str = "f", finite: bool = True) -> None:
        """Check that array field `name` has `shape` (None matches any length) and a dtype kind in `kind`."""
        array = getattr(self, name)
        has_lengths = all(expected in (None, actual) for expected, actual in zip(shape, array.shape))
        if array.ndim != len(shape) or not has_lengths or array.dtype.kind not in kind:
            raise ValueError(f"{type(self).__name__}.{name} is {array.dtype} {array.shape}; expected {kind=}, {shape=}")
        self.check_condition(not finite or np.isfinite(array).all(), f"{name} must be finite")

    def check_condition(self, condition: object, requirement: str) -> None:
        if not condition:
            raise ValueError(f"{type(self).__name__}: {requirement}")

    def get_fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def export_c(self, path: str | os.PathLike[str], prefix: str = "model") -> None:
        """Write this model as C99 source and its header. See `itnet.Surrogate.export_c`."""
        export.export_c(self, path, prefix)

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write this model as an ONNX file. See `itnet.Surrogate.export_onnx`."""
        export.export_onnx(self, path)

    def __reduce__(self) -> tuple[Any, ...]:
        return _create_instance, (type(self), self.get_fields())

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={_format_value(value)}" for name, value in self.get_fields().items())
        return f"{type(self).__name__}({fields})"


def _format_value(value: Any) -> str:
    return f"array{value.shape}" if isinstance(value, np.ndarray) else repr(value)


def _create_instance(frozen_class: type[Frozen], fields: dict[str, Any]) -> Frozen:
    return frozen_class(**fields)


def _freeze_value(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = np.array(value, order="C")
        value.flags.writeable = False
    elif isinstance(value, np.generic):
        value = value.item()
    elif isinstance(value, tuple | list):
        value = tuple(map(_freeze_value, value))
    return value
