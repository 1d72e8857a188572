"""Give a function of two arrays, linear in each, backward passes of our own.

`jax.custom_vjp` would forbid forward mode. Here a tangent is a primitive that computes the function itself,
and whose transpose is the given backward pass.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Bilinear = Callable[[Array, Array], Array]
Backward = Callable[[Array, Array, jax.ShapeDtypeStruct], Array]
"""From the other argument and the result's cotangent, to the cotangent of an argument of that shape."""


def with_gradients(forward: Bilinear, first: Backward | None, second: Backward | None) -> Bilinear:
    """None leaves an argument's derivative to JAX."""

    function = jax.custom_jvp(forward)

    def with_tangent(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
        y, terms = function(*primals), []
        sides = zip(
            primals[::-1], tangents, (lambda b, a: forward(a, b), forward), (first, second), strict=True
        )
        for other, tangent, linear, backward in sides:
            if isinstance(tangent, SymbolicZero):
                continue
            if backward is None or 0 in (other.size, tangent.size, y.size):
                terms.append(linear(other, tangent))
            else:
                terms.append(_tangent.bind(other, tangent, linear=linear, backward=backward))
        return y, reduce(jnp.add, terms) if terms else jnp.zeros_like(y)

    function.defjvp(with_tangent, symbolic_zeros=True)
    return function


def _compute(other: Any, tangent: Any, *, linear: Bilinear, backward: Backward) -> Array:
    return linear(other, tangent)


def _result_type(other: Any, tangent: Any, *, linear: Bilinear, backward: Backward) -> Any:
    return tangent.update(shape=jax.eval_shape(linear, other, tangent).shape)


def _transposed(
    cotangent: Any, other: Any, tangent: Any, *, linear: Bilinear, backward: Backward
) -> list[Any]:
    like = jax.ShapeDtypeStruct(tangent.aval.shape, tangent.aval.dtype)
    return [None, backward(other, ad.instantiate_zeros(cotangent), like)]


def _differentiated(
    primals: Any, tangents: Any, *, linear: Bilinear, backward: Backward
) -> tuple[Array, Array]:
    return jax.jvp(linear, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _batched(
    arrays: Sequence[Any], axes: Sequence[Any], *, linear: Bilinear, backward: Backward
) -> tuple[Any, int]:
    def each_backward(other: Array, cotangent: Array, like: jax.ShapeDtypeStruct) -> Array:
        shape = tuple(size for axis, size in enumerate(like.shape) if axis != axes[1])
        each = jax.vmap(lambda a, g: backward(a, g, like.update(shape=shape)), (axes[0], 0))(other, cotangent)
        return each.sum(0) if axes[1] is None else jnp.moveaxis(each, 0, axes[1])

    return _tangent.bind(*arrays, linear=jax.vmap(linear, tuple(axes)), backward=each_backward), 0


_tangent = Primitive("jaxrt_tangent")
_tangent.def_impl(_compute)
_tangent.def_abstract_eval(_result_type)
mlir.register_lowering(_tangent, mlir.lower_fun(_compute, multiple_results=False))
ad.primitive_transposes[_tangent] = _transposed
ad.primitive_jvps[_tangent] = _differentiated
batching.primitive_batchers[_tangent] = _batched
