"""Run a model with some of its tensors replaced.

The program pauses at each of them, between two jitted stages. So no replacement is compiled in: a new
value or function costs no compile, and a function sees what its closure holds at each call.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..errors import DataError, quoted
from ..graph import Tensor, Usage
from .inputs import as_array, converted
from .program import Program, Slot, Step


def with_pauses(program: Program, slots: Collection[Slot]) -> Program:
    body = program.bodies[program.entry]
    steps = []
    for step in body.steps:
        steps.append(step)
        if step.observed:
            steps += (Step(None, None, (s,), (s,), pauses=True) for s in step.outputs if s in slots)
    return replace(program, bodies={**program.bodies, program.entry: replace(body, steps=tuple(steps))})


def by_index(replacements: Any, tensor_named: Callable[[Any], Tensor]) -> dict[int, Any]:
    """What `Model.patch` was given, by the index of each tensor."""
    if not isinstance(replacements, Mapping):
        raise DataError("`patch` takes {tensor name: value or function}, and then the model's inputs")
    patches = {}
    for name, patch in replacements.items():
        tensor = tensor_named(name)
        if tensor.usage not in (Usage.INPUT, Usage.OUTPUT) or not tensor.type.is_numeric:
            advice = "`with_params` replaces weights, and `step` takes state"
            raise DataError(f"tensor {quoted(tensor.name)} is no activation ({tensor.usage.value}); {advice}")
        if tensor.index in patches:
            raise DataError(f"tensor {quoted(tensor.name)} has two replacements; {name!r} means it too")
        patches[tensor.index] = patch
    return patches


def replacement(patch: Any, computed: Any, tensor: Tensor) -> Any:
    """`patch`, or what it makes of the computed value, in that value's shape and type."""
    what = f"the replacement for {tensor.describe()}"
    value = patch(jnp.asarray(computed)) if callable(patch) else patch
    value = as_array(value, tensor, what)
    if tensor.is_quantized and tensor.quantization and jnp.issubdtype(value.dtype, jnp.floating):
        zero = next(iter(tensor.quantization.zero_point), 0)
        raise DataError(
            f"{what} got {value.dtype}, expected its stored integers, in which a real zero is {zero}. "
            "Its `quantization` has the scale."
        )
    value = converted(value, tensor, what)
    sizes = zip(value.shape[::-1], computed.shape[::-1], strict=False)
    if value.ndim > computed.ndim or any(size not in (1, whole) for size, whole in sizes):
        raise DataError(
            f"{what} got shape {list(value.shape)}, which does not broadcast to {list(computed.shape)}"
        )
    # What is known on the host stays so, since it may be a shape that a later operator needs there.
    return (np if isinstance(value, np.ndarray) else jnp).broadcast_to(value, computed.shape)
