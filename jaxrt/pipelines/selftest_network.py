"""Build the self-test's models from a seed, and record the same ranges with PyTorch."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..circle import serialize_graph
from ..graph import Graph, Operator, Subgraph, Tensor, TensorType
from ..runtime.model import Model, load

Shape = tuple[int, ...]


class _Layers:
    """Tensor 0 is the input, and the last one is the output."""

    def __init__(self, shape: Shape) -> None:
        self.tensors, self._operators = [Tensor("input", shape, TensorType.FLOAT32)], list[Operator]()

    def add(
        self, kind: str, inputs: list[Any], shape: Shape, table: str | None = None, **options: Any
    ) -> int:
        indices = tuple(x if isinstance(x, int) else self._tensor(x.shape, x) for x in inputs)
        self._operators.append(Operator(kind, indices, (self._tensor(shape),), table, options))
        return len(self.tensors) - 1

    def model(self) -> Model:
        subgraph = Subgraph(tuple(self.tensors), tuple(self._operators), (0,), (len(self.tensors) - 1,))
        return load(serialize_graph(Graph((subgraph,))))

    def _tensor(self, shape: Shape, values: np.ndarray | None = None) -> int:
        kind = TensorType.FLOAT32 if values is None else TensorType.of(values.dtype)
        tensor = Tensor(f"t{len(self.tensors)}", shape, kind)
        self.tensors.append(tensor if values is None else tensor.with_data(values))
        return len(self.tensors) - 1


def root_over(divisors: np.ndarray) -> Model:
    layers = _Layers(divisors.shape)
    layers.add("DIV", [layers.add("SQRT", [0], divisors.shape), divisors], divisors.shape, "DivOptions")
    return layers.model()


def resnet(small: bool) -> Model:
    """ResNet-18 with its batch norms folded, or one narrow block of it."""
    side, stem, widths = (32, 8, (16,)) if small else (224, 64, (64, 64, 128, 128, 256, 256, 512, 512))
    layers, rng = _Layers((1, side, side, 3)), np.random.default_rng(0)

    def weights(*shape: int) -> list[np.ndarray]:
        spread = math.sqrt(1.5 / math.prod(shape[1:]))
        return [np.asarray(rng.normal(0, spread, size), np.float32) for size in (shape, shape[0])]

    def window(x: int, channels: int, stride: int) -> tuple[Shape, dict[str, Any]]:
        side = layers.tensors[x].shape[1] // stride
        return (1, side, side, channels), {"padding": "SAME", "stride_h": stride, "stride_w": stride}

    def conv(x: int, channels: int, size: int, stride: int, activation: str = "NONE") -> int:
        shape, options = window(x, channels, stride)
        inputs = [x, *weights(channels, size, size, layers.tensors[x].shape[3])]
        return layers.add(
            "CONV_2D", inputs, shape, "Conv2DOptions", fused_activation_function=activation, **options
        )

    shape, options = window(x := conv(0, stem, 7, 2, "RELU"), stem, 2)
    x = layers.add("MAX_POOL_2D", [x], shape, "Pool2DOptions", filter_height=3, filter_width=3, **options)
    for channels in widths:
        stride = 1 if channels == layers.tensors[x].shape[3] else 2
        y = conv(conv(x, channels, 3, stride, "RELU"), channels, 3, 1)
        terms = [y, x if stride == 1 else conv(x, channels, 1, 2)]
        x = layers.add("ADD", terms, layers.tensors[y].shape, "AddOptions", fused_activation_function="RELU")
    x = layers.add("MEAN", [x, np.array([1, 2], np.int32)], (1, widths[-1]), "ReducerOptions")
    layers.add("FULLY_CONNECTED", [x, *weights(1000, widths[-1])], (1, 1000), "FullyConnectedOptions")
    return layers.model()


def torch_recorder(model: Model, device: str) -> Callable[[np.ndarray], np.ndarray]:
    """From a batch for `resnet` to its [2, records, tensors] extremes, as min/max hooks would take them."""
    import torch
    from torch.nn import functional

    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    subgraph = model.graph.subgraphs[0]

    def placed(array: np.ndarray) -> Any:
        tensor = torch.from_numpy(array).to(device)
        return tensor.permute(0, 3, 1, 2) if array.ndim == 4 else tensor  # channels stay last in memory

    constants = {t.index: placed(t.data.copy()) for t in subgraph.tensors if t.raw is not None}

    def compute(op: Operator, x: Any, *others: Any) -> Any:
        if op.kind in ("CONV_2D", "MAX_POOL_2D"):
            stride, size = op.options["stride_h"], others[0].shape[2] if others else 3
            margin = max(0, size - stride)
            if margin % 2:  # SAME pads the far side more. Zeros do for a pool too, after a RELU
                x, margin = functional.pad(x, (margin // 2, margin // 2 + 1) * 2), 0
            if others:
                return functional.conv2d(x, *others, stride, margin // 2)
            return functional.max_pool2d(x, size, stride)
        if op.kind == "MEAN":
            return x.mean((2, 3))
        return x + others[0] if op.kind == "ADD" else functional.linear(x, *others)

    @torch.inference_mode()
    def record(batch: np.ndarray) -> np.ndarray:
        values = {0: placed(batch)}
        for op in subgraph.operators:
            y = compute(op, *((constants | values)[index] for index in op.inputs))
            values[op.outputs[0]] = y.relu_() if op.options.get("fused_activation_function") == "RELU" else y
        ends = [torch.stack(torch.aminmax(y.movedim(1, -1).flatten(1), dim=1)) for y in values.values()]
        return torch.stack(ends, 2).cpu().numpy()

    return record
