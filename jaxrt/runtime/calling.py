"""Call a model: by the program for inference on concrete values, and by a general one under a transform."""

import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from ..graph import Subgraph
from .evaluator import Evaluator
from .frame import Arguments, Hook, Result, any_fault
from .lazy import lazy
from .passes.hoisting import Hoisted, hoist
from .passes.speed import optimize
from .program import Program, Slot, slots_read

# The program for inference takes up to twice as long to compile, and saves a smaller model little.
_MANY_PRODUCTS, _MANY_OPERATORS = 10**8, 1000

Constants = dict[Slot, Any]


class Caller:
    """The evaluator of a plain call. Call it under `numerics`."""

    def __init__(self, program: Program) -> None:
        self._program, self._platform = program, jax.default_backend()
        # For an integer model that program also compiles sooner.
        is_integer = any(tensor.is_quantized_activation for tensor in program.subgraph.tensors)
        self._repays_compiling = self._platform == "cpu" and (is_integer or _is_large(program.subgraph))
        # By the weights' identities, for as long as they all live.
        self._prepared: dict[tuple[int, ...], tuple[Constants | None, list[Any]]] = {}

    @lazy
    def general(self) -> Evaluator:
        return Evaluator(optimize(self._program, self._platform, Hook().freedom), Hook())

    @lazy
    def _hoisted(self) -> Hoisted:
        return hoist(optimize(self._program, self._platform, Hook().freedom, inference=True))

    @lazy
    def _setup(self) -> Evaluator:
        return Evaluator(self._hoisted.setup, Hook())

    @lazy
    def _inference(self) -> Evaluator:
        return Evaluator(self._hoisted.rest, Hook())

    def __call__(self, arguments: Arguments, inputs: Sequence[Any], state: dict[str, Any]) -> Result:
        is_fast = self._repays_compiling and not _is_transformed()
        if not is_fast or (prepared := self._kept(arguments.constants)) is None:
            return self.general(arguments, inputs, state)
        return self._inference(Arguments({**arguments.constants, **prepared}), inputs, state)

    def _kept(self, weights: Mapping[Slot, Any]) -> Constants | None:
        key, kept = tuple(map(id, weights.values())), self._prepared
        if key not in kept:
            if not all(map(_is_movable, weights.values())):
                return None
            prepared = self._prepare(dict(weights))
            kept[key] = prepared, [weakref.ref(w, lambda _: kept.pop(key, None)) for w in weights.values()]
        return kept[key][0]

    def _prepare(self, constants: Constants) -> Constants | None:
        """What the steps that read only weights give. None leaves the call to the general program."""
        hoisted, made = self._hoisted, {}
        if (body := hoisted.setup.bodies[hoisted.setup.entry]).steps:
            result = self._setup(Arguments(constants), (), {})
            if any_fault(result.faults):
                return None
            made = dict(zip(body.outputs, result.outputs, strict=True))
        # A view of the weight would keep it alive.
        made |= hoisted.laid_out(constants | made, lambda arranged: jax.device_put(np.array(arranged)))
        read = slots_read(hoisted.rest.bodies)
        return {slot: value for slot, value in made.items() if slot in read}


def _is_large(subgraph: Subgraph) -> bool:
    layers = (op for op in subgraph.operators if op.kind in ("CONV_2D", "FULLY_CONNECTED") and op.outputs)
    pairs = ((subgraph.tensors[op.outputs[0]], subgraph.tensors[op.inputs[1]]) for op in layers)
    products = sum(output.size * math.prod(weights.shape[1:]) for output, weights in pairs)
    return products >= _MANY_PRODUCTS or len(subgraph.operators) >= _MANY_OPERATORS


def _is_movable(weight: Any) -> bool:
    """An array that is bound to no device, like those that are made from it."""
    return not weight.committed if isinstance(weight, jax.Array) else isinstance(weight, np.ndarray)


def _is_transformed() -> bool:
    """Whether a caller's jit, vmap or grad is under way, even one that has no part in these values."""
    current = get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(current != get_opaque_trace_state())
