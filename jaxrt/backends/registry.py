"""The table of fast kernels, by operator and platform.

A fast kernel stands in for the function in `ops/` on float32 tensors, and is written in the same way: see
`ops/core/registry.py`. Its `node` is a `Context`. Each needs a case in tests/backends/test_kernels.py.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..ops.core.node import Node
from ..ops.core.registry import Function


@dataclass(frozen=True, eq=False)
class Context(Node):
    """An operator, and what is known about the use of its result."""

    inference: bool  # nothing differentiates it, and it is compiled with `xla.inference_options`
    finite: bool  # a NaN or an infinity may spoil neighbouring outputs too. Implies `inference`
    folds: bool  # it may be computed while tracing, since a shape depends on it
    guards: bool = False  # a kernel for finite values may run if it has a way out for others


@dataclass(frozen=True)
class FastKernel:
    """
    when      whether the kernel applies
    lay_out   rearranges input 1, the filters, once for all records. It gets a NumPy or a JAX array
    as_stored with `lay_out`, the filters as they were follow the rearranged ones
    priority  of the kernels that apply, the highest runs; among equals, the first to be registered
    """

    function: Callable[..., Any]
    when: Callable[[Context], object]
    lay_out: Callable[[Any], Any] | None = None
    priority: int = 0
    as_stored: bool = False


FAST_KERNELS: dict[tuple[str, str], list[FastKernel]] = {}
"""By `Operator.label` and JAX's name for the platform: cpu, gpu."""


def fast_kernel(*labels: str, platform: str, **traits: Any) -> Callable[[Function], Function]:
    """Register a kernel for one or more operators. `traits` are the fields of `FastKernel`."""

    def register(function: Function) -> Function:
        for label in labels:
            FAST_KERNELS.setdefault((label, platform), []).append(FastKernel(function, **traits))
        return function

    return register
