"""Raise an error, rather than give zeros, when an operator without a gradient is differentiated."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from ..errors import UnsupportedError
from .core.binding import Call
from .core.checks import MISFITS
from .core.derivatives import before_derivative, before_pullback
from .core.node import Node
from .core.registry import Require
from .quantized.via_float import is_real

TWIN_ADVICE = "Differentiate `jaxrt.Twin(model)`, which rounds alike but lets gradients pass."


def with_gradient_errors(node: Node, call: Call) -> Call:
    """An index, a comparison or a CAST to plain integers is a step function: its gradient of zero is true."""
    kind = node.operator.kind
    if call.kernel.is_users:
        return replace(call, function=partial(_checking_derivatives, node, call))
    if not any(tensor and tensor.type.is_float for tensor in node.inputs):
        return call
    if kind == "BITCAST":
        reason = "the bits of a float have no gradient. Use `model.cut` to differentiate either side."
    elif any(is_real(tensor) or (tensor.is_quantized and kind == "QUANTIZE") for tensor in node.outputs):
        reason = f"quantized values have no gradient. {TWIN_ADVICE}"
    else:
        return call

    def refuse() -> None:
        raise UnsupportedError(f"{node.describe()}: {reason}")

    def function(*inputs: Any, require: Require) -> tuple[Any, ...]:
        return call.function(*before_derivative(inputs, refuse), require=require)

    return replace(call, function=function)


def _checking_derivatives(node: Node, call: Call, *inputs: Any, require: Require) -> tuple[Any, ...]:
    """JAX differentiates a function long after it has run, and its own error would not name the operator."""
    traced = {
        position: jax.ShapeDtypeStruct(value.shape, value.dtype)
        for position, value in enumerate(inputs)
        if isinstance(value, jax.core.Tracer)
    }
    known = [None if position in traced else value for position, value in enumerate(inputs)]
    perturbed: set[int] = set()

    def differentiate(positions: Sequence[int], backward: bool, given: dict[int, Any]) -> None:
        def function(varied: dict[int, Any]) -> list[Any]:
            operands = (dict(enumerate(known)) | given | varied).values()
            results = call.function(*operands, require=lambda holds, message: None)
            return [y for y in results if jnp.issubdtype(y.dtype, jnp.inexact)]

        varied = {position: given[position] for position in positions}
        results, pull_back = jax.vjp(function, varied)
        if backward:
            pull_back(results)

    def probe(positions: Sequence[int], backward: bool) -> None:
        try:
            jax.eval_shape(partial(differentiate, positions, backward), traced)
        except MISFITS as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            raise UnsupportedError(
                f"{node.describe()}: JAX cannot differentiate its function ({reason}). "
                "Register one that has a rule, from `jax.custom_vjp` or `jax.custom_jvp`."
            ) from error

    def probe_forward(position: int) -> None:
        perturbed.add(position)
        probe([position], False)

    watched = [before_derivative(value, partial(probe_forward, p)) for p, value in enumerate(inputs)]
    return before_pullback(call.function(*watched, require=require), lambda: probe(sorted(perturbed), True))
