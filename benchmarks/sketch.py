"""Write a graph layer by layer, with seeded random weights. Every tensor declares its true shape."""

import math
from typing import Any

import numpy as np

from jaxrt.graph import Graph, Operator, Quantization, Subgraph, Tensor, TensorType

Shape = tuple[int, ...]
Operand = int | np.ndarray | np.generic
"""A tensor's index, or values that become a constant."""


class Sketch:
    def __init__(self, seed: int = 0) -> None:
        self._rng = np.random.default_rng(seed)
        self._tensors: list[Tensor] = []
        self._operators: list[Operator] = []
        self._inputs: list[int] = []

    def shape(self, x: Operand) -> Shape:
        return self._tensors[x].shape if isinstance(x, int) else x.shape

    def input(self, shape: Shape, dtype: Any = np.float32, table: Quantization | None = None) -> int:
        self._inputs.append(self._tensor("input", shape, dtype, table))
        return self._inputs[-1]

    def constant(self, values: np.ndarray | np.generic, table: Quantization | None = None) -> int:
        index = self._tensor("constant", values.shape, values.dtype, table)
        self._tensors[index] = self._tensors[index].with_data(np.asarray(values))
        return index

    def random(self, *shape: int, spread: float = 0.1, mean: float = 0) -> np.ndarray:
        return np.float32(mean) + np.float32(spread) * self._rng.standard_normal(shape, np.float32)

    def op(
        self,
        kind: str,
        inputs: list[Operand],
        shape: Shape,
        options_type: str | None = None,
        *,
        dtype: Any = np.float32,
        table: Quantization | None = None,
        **options: Any,
    ) -> int:
        indices = tuple(x if isinstance(x, int) else self.constant(x) for x in inputs)
        output = self._tensor(kind.lower(), shape, dtype, table)
        self._operators.append(Operator(kind, indices, (output,), options_type, options))
        return output

    def subgraph(self, *outputs: int) -> Subgraph:
        return Subgraph(tuple(self._tensors), tuple(self._operators), tuple(self._inputs), outputs)

    def graph(self, *outputs: int, callees: tuple[Subgraph, ...] = ()) -> Graph:
        return Graph((self.subgraph(*outputs), *callees))

    def binary(self, kind: str, a: Operand, b: Operand, activation: str = "NONE") -> int:
        shape = np.broadcast_shapes(self.shape(a), self.shape(b))
        return self.op(kind, [a, b], shape, f"{kind.title()}Options", fused_activation_function=activation)

    def transpose(self, x: int, order: Shape) -> int:
        return self.op("TRANSPOSE", [x, np.int32(order)], tuple(self.shape(x)[axis] for axis in order))

    def reshape(self, x: int, shape: Shape) -> int:
        return self.op("RESHAPE", [x, np.int32(shape)], shape, "ReshapeOptions", new_shape=shape)

    def mean(self, x: int, axes: Shape) -> int:
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(self.shape(x)))
        return self.op("MEAN", [x, np.int32(axes)], shape, "ReducerOptions", keep_dims=True)

    def pad(self, x: int, margin: int, value: float | None = None) -> int:
        n, height, width, channels = self.shape(x)
        inputs = [x, np.int32([[0, 0], [margin] * 2, [margin] * 2, [0, 0]])]
        shape = (n, height + 2 * margin, width + 2 * margin, channels)
        if value is None:
            return self.op("PAD", inputs, shape)
        return self.op("PADV2", [*inputs, np.float32(value)], shape)

    def conv(
        self,
        x: int,
        channels: int,
        size: int,
        stride: int = 1,
        padding: str = "SAME",
        activation: str = "NONE",
    ) -> int:
        depth = self.shape(x)[3]
        filters = self.random(channels, size, size, depth, spread=math.sqrt(2 / (size * size * depth)))
        shape, options = self._window(x, channels, size, stride, padding, activation)
        return self.op("CONV_2D", [x, filters, self.random(channels)], shape, "Conv2DOptions", **options)

    def depthwise(self, x: int, stride: int, activation: str) -> int:
        channels = self.shape(x)[3]
        inputs = [x, self.random(1, 3, 3, channels, spread=math.sqrt(2 / 9)), self.random(channels)]
        shape, options = self._window(x, channels, 3, stride, "SAME", activation)
        return self.op(
            "DEPTHWISE_CONV_2D", inputs, shape, "DepthwiseConv2DOptions", depth_multiplier=1, **options
        )

    def max_pool(self, x: int, size: int, stride: int) -> int:
        shape, options = self._window(x, self.shape(x)[3], size, stride, "VALID", "NONE")
        return self.op(
            "MAX_POOL_2D", [x], shape, "Pool2DOptions", filter_height=size, filter_width=size, **options
        )

    def dense(self, x: int, units: int) -> int:
        *leading, depth = self.shape(x)
        inputs = [x, self.random(units, depth, spread=math.sqrt(1 / depth)), self.random(units)]
        return self.op(
            "FULLY_CONNECTED", inputs, (*leading, units), "FullyConnectedOptions", keep_num_dims=True
        )

    def matmul(self, a: int, b: int) -> int:
        shape = (*self.shape(a)[:-1], self.shape(b)[-1])
        return self.op("BATCH_MATMUL", [a, b], shape, "BatchMatMulOptions")

    def _window(
        self, x: int, channels: int, size: int, stride: int, padding: str, activation: str
    ) -> tuple[Shape, dict[str, Any]]:
        n, *image, _ = self.shape(x)
        lost = size - 1 if padding == "VALID" else 0
        shape = (n, *(math.ceil((side - lost) / stride) for side in image), channels)
        strides = {"stride_h": stride, "stride_w": stride}
        return shape, {"padding": padding, "fused_activation_function": activation, **strides}

    def _tensor(self, stem: str, shape: Shape, dtype: Any, table: Quantization | None) -> int:
        index = len(self._tensors)
        self._tensors.append(Tensor(f"{stem}_{index}", shape, TensorType.of(dtype), quantization=table))
        return index
