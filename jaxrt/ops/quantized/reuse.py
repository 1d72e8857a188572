"""Let operators that differ only in their scales share one trace and one compiled kernel.

XLA compiles equal kernels once, but it writes a small constant into the kernel that reads it. Behind a
barrier the constant stays an operand, so that a transformer's layers cost little more than one of them.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
from jax import lax


def reused(function: Callable[..., Any]) -> Callable[..., Any]:
    """For `function(x, *numbers)`. With a NumPy `x` it runs on the host."""

    @jax.jit
    @wraps(function)
    def traced(x: Any, *numbers: Any) -> Any:
        return function(x, *lax.optimization_barrier(numbers))

    return lambda x, *numbers: (traced if isinstance(x, jax.Array) else function)(x, *numbers)
