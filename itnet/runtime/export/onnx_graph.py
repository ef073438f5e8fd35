"""Build ONNX graphs from expressions on symbolic tensors."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

type Shape = list[int | str | None]


def _create_operator(op_type: str, is_reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def apply_operator(self: Tensor, other: Any) -> Tensor:
        return self.graph.add_node(op_type, *((other, self) if is_reflected else (self, other)))

    return apply_operator


class Tensor:
    """A named value in a graph. A Python number in an expression becomes a float64 constant."""

    __array_ufunc__ = None  # makes NumPy arrays defer to the reflected operators
    __add__ = __radd__ = _create_operator("Add")
    __mul__ = __rmul__ = _create_operator("Mul")
    __sub__, __rsub__ = _create_operator("Sub"), _create_operator("Sub", is_reflected=True)
    __truediv__, __rtruediv__ = _create_operator("Div"), _create_operator("Div", is_reflected=True)
    __lt__, __le__ = _create_operator("Less"), _create_operator("LessOrEqual")
    __gt__, __ge__ = _create_operator("Greater"), _create_operator("GreaterOrEqual")
    __and__, __or__, __matmul__ = _create_operator("And"), _create_operator("Or"), _create_operator("MatMul")

    def __init__(self, graph: Graph, name: str) -> None:
        self.graph, self.name = graph, name

    def __neg__(self) -> Tensor:
        return self.apply("Neg")

    def __invert__(self) -> Tensor:
        return self.apply("Not")

    def apply(self, op_type: str, *inputs: Any, **attributes: Any) -> Tensor:
        return self.graph.add_node(op_type, self, *inputs, **attributes)

    def select(self, if_true: Any, if_false: Any) -> Tensor:
        return self.apply("Where", if_true, if_false)

    def clip(self, low: Any, high: Any) -> Tensor:
        return self.apply("Max", low).apply("Min", high)

    def take(self, indices: Any, axis: int = 1) -> Tensor:
        return self.apply("Gather", indices if isinstance(indices, Tensor) else np.array(indices, np.int64), axis=axis)

    def sum(self, axis: int = 1) -> Tensor:
        """Sum over `axis`, which keeps a length of 1."""
        return self.apply("ReduceSum", np.array([axis], np.int64))

    def expand_dims(self, axis: int) -> Tensor:
        return self.apply("Unsqueeze", np.array([axis], np.int64))

    def cast_to_float(self) -> Tensor:
        return self.apply("Cast", to=TensorProto.DOUBLE)

    def concatenate(self, *others: Any, axis: int = 1) -> Tensor:
        return self.apply("Concat", *others, axis=axis)


class Graph:
    """A graph under construction. A loop's body shares the name counter of its `parent`."""

    def __init__(self, parent: Graph | None = None) -> None:
        self._counter: Iterator[int] = parent._counter if parent else itertools.count()
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._constants: dict[tuple[str, tuple[int, ...], bytes], onnx.TensorProto] = {}

    def add_input(self, name: str, shape: Shape, element_type: int = TensorProto.DOUBLE) -> Tensor:
        self._inputs.append(helper.make_tensor_value_info(name, element_type, shape))
        return Tensor(self, name)

    def add_output(self, name: str, value: Tensor, shape: Shape, element_type: int = TensorProto.DOUBLE) -> None:
        self._nodes.append(helper.make_node("Identity", [value.name], [name]))
        self._outputs.append(helper.make_tensor_value_info(name, element_type, shape))

    def add_constant(self, value: Any) -> Tensor:
        array = np.asarray(value)
        if array.dtype.kind == "f" or type(value) is int:
            array = array.astype(np.float64)
        key = array.dtype.str, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = numpy_helper.from_array(array, f"constant_{next(self._counter)}")
        return Tensor(self, self._constants[key].name)

    def add_node(self, op_type: str, *inputs: Any, **attributes: Any) -> Tensor:
        names = [(value if isinstance(value, Tensor) else self.add_constant(value)).name for value in inputs]
        output = f"{op_type.lower()}_{next(self._counter)}"
        self._nodes.append(helper.make_node(op_type, names, [output], **attributes))
        return Tensor(self, output)

    def build_proto(self, name: str) -> onnx.GraphProto:
        used_names = {input_name for node in self._nodes for input_name in node.input}
        constants = [constant for constant in self._constants.values() if constant.name in used_names]
        return helper.make_graph(self._nodes, name, self._inputs, self._outputs, constants)


def select_columns(mask: np.ndarray, compute_selected: Callable[[], Tensor], others: Tensor) -> Tensor:
    """Return `compute_selected()` in the columns of `mask`, and `others` elsewhere. An empty mask adds no nodes."""
    if not mask.any():
        return others
    return compute_selected() if mask.all() else others.graph.add_constant(mask).select(compute_selected(), others)


def apply_layer(inputs: Tensor, layer: np.ndarray) -> Tensor:
    """`layer` has a row per unit, with the bias last."""
    return inputs @ layer[:, :-1].T + layer[:, -1]
