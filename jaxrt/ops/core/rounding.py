"""Make a float32 division or square root correctly rounded on a GPU, where XLA approximates both."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla


def in_double(function: Callable[..., Array], *operands: Array) -> Array:
    """No quotient or root of float32 numbers lies so near a rounding boundary that the error tells."""
    with jax.enable_x64(True):
        wide = function(*(x.astype(np.float64) for x in operands))
        # Without this step, LLVM sees that float32 would do, and goes back to the approximation.
        return lax.reduce_precision(wide, exponent_bits=11, mantissa_bits=51).astype(np.float32)


def _correctly_rounded(function: Callable[..., Array], arity: int) -> Callable[..., Array]:
    """`function`, which a GPU computes in float64 if its last operand is float32.

    That operand must have the result's shape, and depend on the others. It takes a primitive to learn the
    platform without tracing a branch for each.
    """
    primitive = Primitive(f"jaxrt_{function.__name__}")

    def slope(n: int, tangent: Array, *operands: Array) -> Array:
        def along(x: Array) -> Array:
            return function(*operands[:n], x, *operands[n + 1 :])

        return jax.jvp(along, (operands[n],), (tangent,))[1]

    primitive.def_impl(partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(lambda *operands: operands[-1])
    ad.defjvp(primitive, *(partial(slope, n) for n in range(arity)))
    (batching.defbroadcasting if arity > 1 else batching.defvectorized)(primitive)
    mlir.register_lowering(primitive, mlir.lower_fun(function, False))
    mlir.register_lowering(primitive, mlir.lower_fun(partial(in_double, function), False), platform="gpu")

    def rounded(*operands: Any) -> Array:
        if operands[-1].dtype != np.float32:
            return function(*operands)
        return primitive.bind(*jnp.broadcast_arrays(*(jnp.asarray(x, np.float32) for x in operands)))

    return rounded


_divide, square_root = _correctly_rounded(jnp.divide, 2), _correctly_rounded(jnp.sqrt, 1)


def exact_quotient(a: Array, b: Any) -> Array:
    """`a / b`, correctly rounded on any device.

    XLA multiplies by the reciprocal of a constant or broadcast divisor, which flips a later FLOOR or ROUND.
    A divisor that depends on `a` is neither, even under vmap, and still fuses.
    """
    return _divide(a, jnp.where(jnp.isnan(a), a, b))
