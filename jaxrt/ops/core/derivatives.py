"""Custom derivative rules that leave values unchanged: zero at singularities, and callbacks for errors."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Tree = TypeVar("Tree")


def flat_where_singular(function: Callable[..., Array]) -> Callable[..., Array]:
    """An elementwise function that passes no gradient at a pole, or outside its domain.

    Graphs take the norm of zeros, and compute a logarithm that a SELECT then discards. There the chain
    rule multiplies zero by infinity, and a user cannot rewrite the graph to avoid it. A NaN operand still
    gives a NaN gradient.
    """
    guarded = jax.custom_jvp(lambda *operands: function(*operands))

    @partial(guarded.defjvp, symbolic_zeros=True)
    def _(operands: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        y, terms = guarded(*operands), []  # guarded, as is the slope, for derivatives of this derivative
        has_zero = reduce(lax.bitwise_or, [lax.eq(x, lax.full_like(x, 0)) for x in operands])
        is_number = reduce(lax.bitwise_and, [lax.eq(x, x) for x in operands])
        for n, tangent in enumerate(tangents):
            if not isinstance(tangent, SymbolicZero):
                slope = flat_where_singular(partial(_slope, function, n))(*operands)
                # An infinite slope away from zero has merely overflowed, and must not pass for none.
                undefined = ~lax.is_finite(y) | lax.ne(slope, slope) | (has_zero & ~lax.is_finite(slope))
                flat = partial(lax.select, is_number & undefined, lax.full_like(y, 0))
                terms.append(lax.mul(flat(tangent), flat(slope)))
        return y, reduce(lax.add, terms)

    def wrapped(*operands: Array) -> Array:
        dtype = jnp.result_type(*operands)
        if not jnp.issubdtype(dtype, jnp.floating):
            return function(*operands)
        return guarded(*jnp.broadcast_arrays(*(x.astype(dtype) for x in operands)))

    return wrapped


def _slope(function: Callable[..., Array], n: int, *operands: Array) -> Array:
    def along(x: Array) -> Array:
        return function(*operands[:n], x, *operands[n + 1 :])

    return jax.jvp(along, (operands[n],), (lax.full_like(operands[n], 1),))[1]


def before_derivative(values: Tree, check: Callable[[], None]) -> Tree:
    """`values`, but `check` is called if they turn out to depend on what is being differentiated."""

    def checked(tangent: Array) -> Array:
        check()
        return tangent

    return _with_tangent_rule(values, checked)


def before_pullback(values: Tree, check: Callable[[], None]) -> Tree:
    """`values`, but `check` is called if a gradient flows back through them. `jax.jvp` does not call it."""
    return _with_tangent_rule(values, partial(_watched.bind, check=check))


def _with_tangent_rule(values: Tree, rule: Callable[[Array], Array]) -> Tree:
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda primals, tangents: (primals[0], rule(tangents[0])))

    def marked(x: Any) -> Any:
        return identity(x) if isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.inexact) else x

    return jax.tree.map(marked, values)


def _pull_back(cotangent: Any, _: Any, *, check: Callable[[], None]) -> list[Any]:
    check()
    return [cotangent]


# Only a primitive learns that it is being transposed without also forbidding forward mode or vmap.
_watched = Primitive("jaxrt_watched")
_watched.def_impl(lambda x, check: x)
_watched.def_abstract_eval(lambda x, check: x)
ad.deflinear2(_watched, _pull_back)
batching.defvectorized(_watched)
mlir.register_lowering(_watched, lambda context, x, check: [x])


@jax.custom_jvp
def with_tangents_of(source: Tree, values: Tree) -> tuple[Tree, Any]:
    """`values` with the derivatives of `source`, and whether any are being taken."""
    return values, jnp.asarray(False)


@partial(with_tangents_of.defjvp, symbolic_zeros=True)
def _(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    values, _ = with_tangents_of(*primals)  # a second derivative must find the source again
    return (values, jnp.asarray(True)), (tangents[0], np.zeros((), jax.dtypes.float0))
