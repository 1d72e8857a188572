"""Build Open Image Denoise's U-Net from a weight file, which has names and shapes but no graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrt.errors import DataError, quoted
from jaxrt.graph import Graph, Operator, Subgraph, Tensor, TensorType

from .tza import TzaTensor

_FREE = -1


@dataclass(frozen=True)
class Topology:
    """Convolutions by stage. A pooling follows each encoder stage; an upsampling leads each decoder stage."""

    encoder: Sequence[Sequence[str]]
    bottom: Sequence[str]
    decoder: Sequence[Sequence[str]]
    last: str
    suffixes: tuple[str, str] = (".weight", ".bias")

    @property
    def names(self) -> list[str]:
        stages = [*self.encoder, self.bottom, *self.decoder, [self.last]]
        return [layer + suffix for stage in stages for layer in stage for suffix in self.suffixes]


def _pairs(prefix: str, levels: Sequence[int]) -> list[list[str]]:
    return [[f"{prefix}_conv{level}a", f"{prefix}_conv{level}b"] for level in levels]


_ENCODER = [["enc_conv0", "enc_conv1"], ["enc_conv2"], ["enc_conv3"], ["enc_conv4"]]
TOPOLOGIES = {
    "four-level": Topology(_ENCODER, _pairs("enc", [5])[0], _pairs("dec", [4, 3, 2, 1]), "dec_conv0"),
    "large": Topology(
        _pairs("enc", [1, 2, 3, 4]), _pairs("enc", [5])[0], _pairs("dec", [4, 3, 2, 1]), "dec_conv1c"
    ),
    "five-level": Topology([*_ENCODER, ["enc_conv5"]], [], _pairs("dec", [5, 4, 3, 2, 1]), "dec_conv0"),
    "early five-level": Topology(
        [["conv1", "conv1b"], ["conv2"], ["conv3"], ["conv4"], ["conv5"]],
        [],
        [[f"conv{number}", f"conv{number}b"] for number in range(6, 11)],
        "conv11",
        suffixes=("/W", "/b"),
    ),
}


def unet(archive: Mapping[str, TzaTensor], size: tuple[int, int] | None = None) -> Graph:
    """The network alone, on NHWC images of any height and width or of a fixed `size`.

    As in Open Image Denoise, the image is padded with zeros until every pooling halves it exactly, and
    the result is cropped. The last convolution has a ReLU too: every release either applies one or clamps
    at 0 straight afterwards.
    """
    topology = _recognize(archive)
    layers = _UNetBuilder(archive, topology.suffixes)
    channels = layers.weights(topology.encoder[0][0])[0].shape[3]
    image = layers.tensor(Tensor("input", (1, *(size or (_FREE, _FREE)), channels)))
    x = padded = layers.pad(image, 2 ** len(topology.encoder))
    skips = []
    for level, stage in enumerate(topology.encoder, 1):
        skips.append(x)
        x = layers.pool(f"pool{level}", layers.convolve(x, stage))
    x = layers.convolve(x, topology.bottom)
    for stage in topology.decoder:
        x = layers.convolve(layers.join(f"level{len(skips)}", x, skips.pop()), stage)
    x = layers.convolve(x, [topology.last])
    return layers.graph(image, x if padded == image else layers.crop(x, image))


def _recognize(archive: Mapping[str, TzaTensor]) -> Topology:
    kind, topology = min(TOPOLOGIES.items(), key=lambda item: len(set(item[1].names) ^ set(archive)))
    missing = [name for name in topology.names if name not in archive]
    if len(missing) > len(topology.names) // 2:
        raise DataError(
            "these are not the weights of an Open Image Denoise network. To put them into a model by name, "
            "give that model with --model."
        )
    surplus = [name for name in archive if name not in topology.names]
    if missing or surplus:
        fault = f"lack {quoted(missing[0])}" if missing else f"also have {quoted(surplus[0])}"
        raise DataError(f"the weights are closest to Open Image Denoise's {kind} network, but {fault}")
    return topology


class _UNetBuilder:
    """Collects the graph. Tensors are passed around as indices, and their shapes have -1 where free."""

    def __init__(self, archive: Mapping[str, TzaTensor], suffixes: tuple[str, str]) -> None:
        self.archive, self.suffixes = archive, suffixes
        self.tensors: list[Tensor] = []
        self.operators: list[Operator] = []

    def graph(self, image: int, result: int) -> Graph:
        subgraph = Subgraph(tuple(self.tensors), tuple(self.operators), (image,), (result,), "main")
        return Graph((subgraph,), description="Open Image Denoise U-Net, converted by jaxrt")

    def tensor(self, tensor: Tensor) -> int:
        if _FREE in tensor.shape:
            tensor = Tensor(tensor.name, tuple(map(abs, tensor.shape)), shape_signature=tensor.shape)
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def weights(self, layer: str) -> tuple[np.ndarray, np.ndarray]:
        names = [layer + suffix for suffix in self.suffixes]
        filter, bias = (self.archive[name] for name in names)
        values = filter.in_circle_order()
        if sorted(filter.layout) != sorted("oihw") or values.shape[1:3] != (3, 3) or not values.size:
            found = f"{list(filter.values.shape)} with layout {quoted(filter.layout)}"
            raise DataError(f"{quoted(names[0])} is {found}, expected [out, in, 3, 3] with layout 'oihw'")
        if bias.values.shape != values.shape[:1]:
            raise DataError(f"{quoted(names[1])} is {list(bias.values.shape)}, expected [{len(values)}]")
        if values.dtype.kind != "f" or bias.values.dtype.kind != "f":
            raise DataError(f"the weights of {quoted(layer)} are integers, expected float32 or float16")
        return values, bias.values

    def convolve(self, x: int, layers: Sequence[str]) -> int:
        for layer in layers:
            weights, (*outer, channels) = self.weights(layer), self._shape(x)
            if weights[0].shape[3] != channels:
                raise DataError(f"{quoted(layer)} takes {weights[0].shape[3]} channels, but gets {channels}")
            constants = [
                self.tensor(Tensor(layer + suffix, ()).with_data(values))
                for suffix, values in zip(self.suffixes, weights, strict=True)
            ]
            options = {
                "padding": "SAME",
                "stride_h": 1,
                "stride_w": 1,
                "fused_activation_function": "RELU",
            }
            output = Tensor(layer, (*outer, len(weights[1])))
            x = self._apply("CONV_2D", [x, *constants], output, "Conv2DOptions", **options)
        return x

    def pool(self, name: str, x: int) -> int:
        _, height, width, channels = self._shape(x)
        output = Tensor(name, (1, height // 2, width // 2, channels))  # -1 stays -1
        window = dict.fromkeys(["stride_h", "stride_w", "filter_height", "filter_width"], 2)
        return self._apply("MAX_POOL_2D", [x], output, "Pool2DOptions", padding="VALID", **window)

    def join(self, name: str, x: int, skip: int) -> int:
        """`x` upsampled, then `skip`."""
        (*outer, skip_channels), channels = self._shape(skip), self._shape(x)[3]
        size = self._sizes(f"{name}/size", skip, 1, 2)
        output = Tensor(f"{name}/upsampled", (*outer, channels))
        x = self._apply("RESIZE_NEAREST_NEIGHBOR", [x, size], output, "ResizeNearestNeighborOptions")
        output = Tensor(f"{name}/joined", (*outer, channels + skip_channels))
        return self._apply("CONCATENATION", [x, skip], output, "ConcatenationOptions", axis=3)

    def pad(self, x: int, alignment: int) -> int:
        shape, multiples = self._shape(x), [1, alignment, alignment, 1]
        if _FREE in shape:
            zeros, sizes = self._integers("pad/before", [0] * 4), self._sizes("pad/shape", x, 0, 4)
            negated = self._apply("SUB", [zeros, sizes], _vector("pad/negated", 4), "SubOptions")
            inputs = [negated, self._integers("pad/alignment", multiples)]
            after = self._apply("FLOOR_MOD", inputs, _vector("pad/after", 4), "FloorModOptions")
            output = _vector("pad/paddings", 4, 2)
            paddings = self._apply("PACK", [zeros, after], output, "PackOptions", values_count=2, axis=1)
        else:
            extra = -np.array(shape) % multiples
            if not extra.any():
                return x
            paddings = self._integers("pad/paddings", [[0, cells] for cells in extra])
            shape = tuple((shape + extra).tolist())
        return self._apply("PAD", [x, paddings], Tensor("padded", shape), "PadOptions")

    def crop(self, x: int, image: int) -> int:
        shape = (*self._shape(image)[:3], self._shape(x)[3])
        if _FREE in shape:
            parts = [self._sizes("crop/outer", image, 0, 3), self._integers("crop/channels", shape[3:])]
            size = self._apply("CONCATENATION", parts, _vector("crop/size", 4), "ConcatenationOptions")
        else:
            size = self._integers("crop/size", shape)
        inputs = [x, self._integers("crop/begin", [0] * 4), size]
        return self._apply("SLICE", inputs, Tensor("output", shape), "SliceOptions")

    def _shape(self, x: int) -> tuple[int, ...]:
        return self.tensors[x].signature

    def _sizes(self, name: str, x: int, first: int, count: int) -> int:
        """Some of the sizes of `x`, as a tensor."""
        if _FREE not in self._shape(x):
            return self._integers(name, self._shape(x)[first : first + count])
        whole = _vector(name if count == 4 else f"{name}/shape", 4)
        shape = self._apply("SHAPE", [x], whole, "ShapeOptions", out_type=TensorType.INT32)
        if count == 4:
            return shape
        bounds = [self._integers(f"{name}/first", [first]), self._integers(f"{name}/count", [count])]
        return self._apply("SLICE", [shape, *bounds], _vector(name, count), "SliceOptions")

    def _integers(self, name: str, values: Sequence[Any]) -> int:
        return self.tensor(_vector(name).with_data(np.array(values)))

    def _apply(self, kind: str, inputs: Sequence[int], output: Tensor, table: str, **options: Any) -> int:
        index = self.tensor(output)
        self.operators.append(Operator(kind, tuple(inputs), (index,), table, options))
        return index


def _vector(name: str, *shape: int) -> Tensor:
    return Tensor(name, shape, TensorType.INT32)
