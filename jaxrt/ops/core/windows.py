"""Where a sliding window goes: SAME and VALID padding as TFLite defines them."""

from collections.abc import Sequence

from ...errors import ModelError

Pads = tuple[tuple[int, int], ...]
"""Cells before and after, for each spatial axis."""


def spans(window: Sequence[int], dilations: Sequence[int]) -> tuple[int, ...]:
    """How many cells a dilated window covers."""
    if min(dilations) < 1:
        raise ModelError(f"its dilations are {list(dilations)}, expected positive numbers")
    return tuple((size - 1) * dilation + 1 for size, dilation in zip(window, dilations, strict=True))


def pads(padding: str, sizes: Sequence[int], window: Sequence[int], strides: Sequence[int]) -> Pads:
    """SAME makes room for ceil(size / stride) windows, and puts an odd cell after the data."""
    if len(sizes) != len(window):
        raise ModelError(f"its input has rank {len(sizes) + 2}, expected {len(window) + 2}")
    if min(*window, *strides) < 1:
        raise ModelError(
            f"its window is {list(window)} with strides {list(strides)}, expected positive numbers"
        )
    if padding == "VALID":
        return ((0, 0),) * len(sizes)
    if padding != "SAME":
        raise ModelError(f"its padding is {padding!r}, expected SAME or VALID")
    totals = [max(span - 1 - (n - 1) % step, 0) for n, span, step in zip(sizes, window, strides, strict=True)]
    return tuple((total // 2, total - total // 2) for total in totals)


def transposed_pads(
    padding: str, sizes: Sequence[int], wanted: Sequence[int], window: Sequence[int], strides: Sequence[int]
) -> Pads:
    """Padding of the stride-dilated input that makes a plain convolution give the `wanted` sizes.

    A negative number crops. The origin is that of the forward convolution, from `wanted` to `sizes`.
    """
    forward = pads(padding, wanted, window, strides)
    return tuple(
        (span - 1 - before, goal + before - (n - 1) * step - 1)
        for n, goal, span, step, (before, _) in zip(sizes, wanted, window, strides, forward, strict=True)
    )
