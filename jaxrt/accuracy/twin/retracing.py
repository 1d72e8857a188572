"""Compile once for functions that differ only in their numbers, as a model does between steps of training."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var, jaxpr_as_fun


@dataclass(frozen=True)
class _Code:
    key: Hashable
    jaxpr: Jaxpr = field(compare=False)


def call_retraced(function: Callable[..., Any], *arguments: Any) -> Any:
    """Trace the function anew, and hand its constants to compiled code as arguments."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    jaxpr, numbers = traced.jaxpr, {}

    def lifted(atom: Any) -> Var:
        if isinstance(atom, Var):
            return atom
        numbers[variable := Var(atom.aval)] = np.asarray(atom.val, atom.aval.dtype)
        return variable

    equations = [each.replace(invars=[*map(lifted, each.invars)]) for each in jaxpr.eqns]
    jaxpr = jaxpr.replace(
        constvars=[],
        invars=[*jaxpr.constvars, *numbers, *jaxpr.invars],
        eqns=equations,
        debug_info=jaxpr.debug_info.with_unknown_names(),
    )
    compiled = _compiled(_Code(_key(jaxpr), jaxpr))
    results = compiled(*traced.consts, *numbers.values(), *jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


@lru_cache(32)
def _compiled(code: _Code) -> Callable[..., Any]:
    return jax.jit(jaxpr_as_fun(ClosedJaxpr(code.jaxpr, ())))


def _key(value: Any) -> Hashable:
    """Equal for code that computes the same. Numbers within a branch or a loop are part of it."""
    if isinstance(value, tuple | list):
        return tuple(map(_key, value))
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return value
    constants: tuple[bytes, ...] = ()
    if isinstance(value, ClosedJaxpr):  # in jax 0.12 the two classes are one
        value, constants = value.jaxpr, tuple(np.asarray(constant).tobytes() for constant in value.consts)
    order: dict[Var, int] = {}

    def named(*atoms: Any) -> Hashable:
        return tuple(
            (
                a.aval,
                np.asarray(a.val).tobytes() if isinstance(a, Literal) else order.setdefault(a, len(order)),
            )
            for a in atoms
        )

    def options(equation: Any) -> Hashable:
        # The rules of a custom derivative are new objects in every trace, and none is taken here.
        is_custom = "call_jaxpr" in equation.params
        return _key(equation.params["call_jaxpr"] if is_custom else sorted(equation.params.items()))

    inputs = named(*value.constvars, *value.invars)
    steps = tuple((e.primitive, options(e), named(*e.invars), named(*e.outvars)) for e in value.eqns)
    return constants, inputs, steps, named(*value.outvars)
