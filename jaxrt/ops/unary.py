"""Elementwise mathematics of one operand."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from .core.derivatives import flat_where_singular
from .core.registry import operator
from .core.rounding import square_root

_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "ABS": jnp.abs,
    "CEIL": jnp.ceil,
    "COMPLEX_ABS": jnp.abs,
    "COS": jnp.cos,
    "CUSTOM:Erf": lax.erf,
    "EXP": flat_where_singular(jnp.exp),
    "FLOOR": jnp.floor,
    "IMAG": jnp.imag,
    "LOG": flat_where_singular(jnp.log),
    "LOGICAL_NOT": jnp.logical_not,
    "NEG": jnp.negative,
    "REAL": jnp.real,
    "ROUND": jnp.rint,  # ties go to even here, unlike in quantization
    "RSQRT": flat_where_singular(lax.rsqrt),
    "SIGN": jnp.sign,
    "SIN": jnp.sin,
    "SQRT": flat_where_singular(square_root),
    "SQUARE": jnp.square,
    "ZEROS_LIKE": jnp.zeros_like,
}


def _kernel(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Hide the function's other parameters, which would be taken for options."""
    return lambda x: function(x)


for _label, _function in _FUNCTIONS.items():
    operator(_label)(_kernel(_function))
