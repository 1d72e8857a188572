"""A function of two arrays, linear in each, with a backward pass of our own choosing.

`jax.custom_vjp` would forbid forward mode. Here a tangent is a primitive that computes the function itself,
and whose transpose is the given pull.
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
Pull = Callable[[Array, Array, jax.ShapeDtypeStruct], Array]
"""From the other argument and the result's cotangent, to the cotangent of an argument of that shape."""


def with_pulls(forward: Bilinear, first: Pull | None, second: Pull | None) -> Bilinear:
    """None leaves an argument's derivative to JAX."""

    function = jax.custom_jvp(forward)

    def with_tangent(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
        y, terms = function(*primals), []
        sides = zip(
            primals[::-1], tangents, (lambda b, a: forward(a, b), forward), (first, second), strict=True
        )
        for other, tangent, linear, pull in sides:
            if isinstance(tangent, SymbolicZero):
                continue
            if pull is None or 0 in (other.size, tangent.size, y.size):
                terms.append(linear(other, tangent))
            else:
                terms.append(_tangent.bind(other, tangent, linear=linear, pull=pull))
        return y, reduce(jnp.add, terms) if terms else jnp.zeros_like(y)

    function.defjvp(with_tangent, symbolic_zeros=True)
    return function


def _compute(other: Any, tangent: Any, *, linear: Bilinear, pull: Pull) -> Array:
    return linear(other, tangent)


def _result_type(other: Any, tangent: Any, *, linear: Bilinear, pull: Pull) -> Any:
    return tangent.update(shape=jax.eval_shape(linear, other, tangent).shape)


def _transposed(cotangent: Any, other: Any, tangent: Any, *, linear: Bilinear, pull: Pull) -> list[Any]:
    like = jax.ShapeDtypeStruct(tangent.aval.shape, tangent.aval.dtype)
    return [None, pull(other, ad.instantiate_zeros(cotangent), like)]


def _differentiated(primals: Any, tangents: Any, *, linear: Bilinear, pull: Pull) -> tuple[Array, Array]:
    return jax.jvp(linear, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _batched(arrays: Sequence[Any], axes: Sequence[Any], *, linear: Bilinear, pull: Pull) -> tuple[Any, int]:
    def pull_each(other: Array, cotangent: Array, like: jax.ShapeDtypeStruct) -> Array:
        shape = tuple(size for axis, size in enumerate(like.shape) if axis != axes[1])
        each = jax.vmap(lambda a, g: pull(a, g, like.update(shape=shape)), (axes[0], 0))(other, cotangent)
        return each.sum(0) if axes[1] is None else jnp.moveaxis(each, 0, axes[1])

    return _tangent.bind(*arrays, linear=jax.vmap(linear, tuple(axes)), pull=pull_each), 0


_tangent = Primitive("jaxrt_tangent")
_tangent.def_impl(_compute)
_tangent.def_abstract_eval(_result_type)
mlir.register_lowering(_tangent, mlir.lower_fun(_compute, multiple_results=False))
ad.primitive_transposes[_tangent] = _transposed
ad.primitive_jvps[_tangent] = _differentiated
batching.primitive_batchers[_tangent] = _batched
