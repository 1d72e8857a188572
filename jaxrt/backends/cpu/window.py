"""A window that slides over an image, as shifted slices of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jax import Array, ShapeDtypeStruct

from ...ops.core.windows import Pads, pads, spans
from .rows import padded

Pair = tuple[int, int]


@dataclass(frozen=True)
class Window:
    size: Pair
    padding: str
    strides: Pair
    dilations: Pair

    @classmethod
    def of(cls, size: tuple[int, ...], options: Mapping[str, Any]) -> "Window":
        return cls(
            (size[0], size[1]),
            options.get("padding", "SAME"),
            (options.get("stride_h", 0), options.get("stride_w", 0)),
            (options.get("dilation_h_factor", 1), options.get("dilation_w_factor", 1)),
        )

    def pads(self, x: Array | ShapeDtypeStruct) -> Pads:
        return pads(self.padding, x.shape[1:-1], spans(self.size, self.dilations), self.strides)

    def counts(self, x: Array) -> list[int]:
        """The output's height and width."""
        axes = zip(x.shape[1:3], self.pads(x), spans(self.size, self.dilations), self.strides, strict=True)
        return [max(0, (size + sum(pad) - span) // stride + 1) for size, pad, span, stride in axes]

    def taps(self, x: Array, border: float = 0, *, on_rows: bool = False) -> list[Array]:
        """For each cell of the window, row by row, the cells of the image that it meets."""
        reach = [max(0, (n - 1) * stride + 1) for n, stride in zip(self.counts(x), self.strides, strict=True)]
        tops, lefts = (range(0, n * step, step) for n, step in zip(self.size, self.dilations, strict=True))
        down, across = self.strides
        x = padded(x, self.pads(x), border, on_rows=on_rows)
        return [
            x[:, top : top + reach[0] : down, left : left + reach[1] : across]
            for top in tops
            for left in lefts
        ]
