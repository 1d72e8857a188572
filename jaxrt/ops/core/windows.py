"""The sliding window of a convolution or a pool, with SAME and VALID padding as TFLite defines them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...errors import ModelError
from .node import Node

Shape = tuple[int, ...]
Pads = tuple[tuple[int, int], ...]
"""Cells before and after, for each spatial axis. A negative number crops."""


@dataclass(frozen=True)
class Window:
    """Each tuple has an entry for each spatial axis. A `shape` is that of an image with its channels last."""

    size: Shape
    padding: str | Pads = "VALID"
    strides: Shape = (1, 1)
    dilations: Shape = (1, 1)
    spacing: Shape | None = None  # spreads the image's cells apart, for a transposed convolution

    @classmethod
    def of(cls, node: Node, size: Shape | None = None) -> "Window":
        """From the operator's options. Only a pool has its size among them."""
        options, axes = node.operator.options, "dhw" if "3D" in node.operator.kind else "hw"
        return cls(
            (options.get("filter_height", 0), options.get("filter_width", 0)) if size is None else size,
            options.get("padding", "SAME"),
            tuple(options.get(f"stride_{axis}", 0) for axis in axes),
            tuple(options.get(f"dilation_{axis}_factor", 1) for axis in axes),
        )

    @property
    def spans(self) -> Shape:
        """How many cells the dilated window covers."""
        if min(self.dilations) < 1:
            raise ModelError(f"its dilations are {list(self.dilations)}, expected positive numbers")
        return tuple((size - 1) * step + 1 for size, step in zip(self.size, self.dilations, strict=True))

    def pads(self, shape: Sequence[int]) -> Pads:
        """SAME makes room for ceil(size / stride) windows, and puts an odd cell after the data."""
        spans, strides = self.spans, self.strides
        if len(shape) != len(spans) + 2:
            raise ModelError(f"its input has rank {len(shape)}, expected {len(spans) + 2}")
        if min(*spans, *strides) < 1:
            found = f"{list(spans)} with strides {list(strides)}"
            raise ModelError(f"its window is {found}, expected positive numbers")
        if isinstance(self.padding, tuple):
            return self.padding
        if self.padding == "VALID":
            return ((0, 0),) * len(spans)
        if self.padding != "SAME":
            raise ModelError(f"its padding is {self.padding!r}, expected SAME or VALID")
        axes = zip(shape[1:-1], spans, strides, strict=True)
        totals = [max(span - 1 - (n - 1) % step, 0) for n, span, step in axes]
        return tuple((total // 2, total - total // 2) for total in totals)

    def starts(self, shape: Shape) -> list[np.ndarray]:
        """For each spatial axis, the first cell of each window. A negative one lies in the padding."""
        axes = zip(shape[1:-1], self.spans, self.strides, self.pads(shape), strict=True)
        return [np.arange(-a, n + b - span + 1, step, dtype=np.int32) for n, span, step, (a, b) in axes]

    def transposed(self, shape: Shape, wanted: Sequence[int]) -> "Window":
        """The window with which a plain convolution gives a transposed one's `wanted` output shape.

        The origin is that of the forward convolution, from `wanted` to `shape`.
        """
        axes = zip(shape[1:-1], wanted[1:-1], self.spans, self.strides, self.pads(wanted), strict=True)
        pads = tuple((span - 1 - a, goal + a - (n - 1) * step - 1) for n, goal, span, step, (a, _) in axes)
        return replace(self, padding=pads, strides=(1,) * len(pads), spacing=self.strides)

    def padded(self, x: Array, border: Any = 0) -> Array:
        return pad_image(x, self.pads(x.shape), border, self.spacing)

    def taps(self, padded: Array) -> list[Array]:
        """For each cell of a 2-D window, row by row, the slice of the padded image that it meets."""
        slices = []
        for n, span, step, gap in zip(
            padded.shape[1:3], self.spans, self.strides, self.dilations, strict=True
        ):
            reach = max(0, (n - span) // step * step + 1)
            slices.append([slice(start, start + reach, step) for start in range(0, span, gap)])
        return [padded[:, rows, columns] for rows, columns in product(*slices)]


def pad_image(x: Array, margins: Pads, border: Any = 0, spacing: Shape | None = None) -> Array:
    spatial = [(*pad, gap - 1) for pad, gap in zip(margins, spacing or (1, 1), strict=True)]
    return lax.pad(x, jnp.asarray(border, x.dtype), [(0, 0, 0), *spatial, (0, 0, 0)])
