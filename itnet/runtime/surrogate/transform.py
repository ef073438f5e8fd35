"""The map from a simulator's inputs and outputs to the features and targets that its emulator learns."""

from functools import cached_property

import numpy as np

from itnet.runtime.frozen import Frozen
from itnet.runtime.surrogate.inputs import InputEncoding
from itnet.runtime.surrogate.output_layer import OutputLayer

MAX_LOGARITHM = 700.0  # its exponential is finite


class DataTransform(Frozen):
    """Inputs are encoded, then scaled. Outputs get a logarithm or square root, then weights, then the output layer.

    For the optional fields, None means that no input or output has the property.
    """

    centre: np.ndarray  # (n_features,)
    inverse_scale: np.ndarray  # 0 for a constant feature
    is_logarithmic: np.ndarray  # (n_outputs,)
    sqrt_output_weight: np.ndarray
    layer: OutputLayer
    encoding: InputEncoding | None = None
    is_square_root: np.ndarray | None = None
    is_non_negative: np.ndarray | None = None  # predictions of these outputs are clipped at 0

    def validate(self) -> None:
        self.check_array("centre", None if self.encoding is None else len(self.encoding.sources))
        self.check_array("inverse_scale", len(self.centre))
        for name in ("is_logarithmic", "is_square_root", "is_non_negative"):
            if getattr(self, name) is not None:
                self.check_array(name, self.layer.columns.count, kind="b")
        self.check_array("sqrt_output_weight", self.layer.columns.count)
        self.check_condition((self.sqrt_output_weight > 0).all(), "sqrt_output_weight must be positive")

    @cached_property
    def input_encoding(self) -> InputEncoding:
        return self.encoding or InputEncoding(((),) * len(self.centre), np.zeros(len(self.centre)))

    @cached_property
    def exponents(self) -> np.ndarray:
        """The power that is modelled of each output: 1, 0.5, or 0 for its logarithm."""
        roots = 1.0 if self.is_square_root is None else np.where(self.is_square_root, 0.5, 1.0)
        return np.where(self.is_logarithmic, 0.0, roots)

    @cached_property
    def floor(self) -> np.ndarray:
        """The lower bound of each output after its power."""
        is_clipped = self.exponents == 0.5
        if self.is_non_negative is not None:
            is_clipped |= self.is_non_negative & ~self.is_logarithmic
        return np.where(is_clipped, 0.0, -np.inf)

    @cached_property
    def has_logarithmic_output(self) -> bool:
        return bool(self.is_logarithmic.any())

    def scale_inputs(self, X: np.ndarray) -> np.ndarray:
        return (self.input_encoding.encode(X) - self.centre) * self.inverse_scale

    def scale_outputs(self, Y: np.ndarray) -> np.ndarray:
        return apply_power(Y, self.exponents) * self.sqrt_output_weight

    def decode_targets(self, targets: np.ndarray) -> np.ndarray:
        """Return the outputs in their own units."""
        return self.invert_power(self.layer.inverse_transform(targets) / self.sqrt_output_weight)

    def invert_power(self, values: np.ndarray) -> np.ndarray:
        return invert_power(np.maximum(values, self.floor), self.exponents)


def apply_power(Y: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    """Return each column's logarithm (exponent 0), square root (0.5) or values (1). Y is not modified."""
    if (exponents == 1).all():
        return Y
    result = Y.astype(float)
    with np.errstate(divide="ignore", invalid="ignore"):
        np.log(result, out=result, where=exponents == 0)
    np.maximum(result, 0, out=result, where=exponents == 0.5)
    return np.sqrt(result, out=result, where=exponents == 0.5)


def invert_power(values: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    """Invert `apply_power`. A negative square root gives 0."""
    if (exponents == 1).all():
        return values
    result = np.where(exponents == 0.5, np.maximum(values, 0) ** 2, values)
    return np.exp(np.minimum(values, MAX_LOGARITHM), out=result, where=exponents == 0)


def differentiate_inverse_power(Y: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    """Return the derivative of `invert_power` where it equals Y."""
    return np.where(exponents == 0, Y, np.where(exponents == 0.5, 2 * np.sqrt(np.abs(Y)), 1))
