"""Compile the setup and the batches of a Runner, or find them on disk."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from ..backends.devices import Device
from ..ops.core.registry import NeedsValues, kernel_of
from . import disk_cache
from .batching import Batched
from .cache_keys import key_of, types_of
from .evaluation import evaluate
from .evaluator import Evaluator
from .executable import Executable
from .frame import Arguments, Check, Hook, Result
from .passes.hoisting import hoist
from .program import Program
from .structure import structure_digest

Finish = Callable[[Result], Any]
"""Picks, on the device, what leaves it for one record."""


def key_on_disk(executable: Executable, *choices: Any) -> str | None:
    """It covers every constant but the learnable weights, on whose values no program depends."""
    graph, weights = executable.graph, executable.param_places
    kernels = (kernel_of(op) for subgraph in graph.subgraphs for op in subgraph.operators)
    if not disk_cache.is_on() or any(kernel and kernel.is_users for kernel in kernels):
        return None
    # Kernels for quantized tensors read their operands from the graph, so there every weight counts.
    is_quantized = any(tensor.is_quantized for subgraph in graph.subgraphs for tensor in subgraph.tensors)
    structure = structure_digest(graph, () if is_quantized else weights.values())
    inline = dict(executable.program.inline)
    return key_of(structure, inline, weights, executable.entry, executable.loop_bound, choices)


class Compiled:
    """The programs and compiled functions of a Runner, which serve for any values of the weights."""

    def __init__(
        self, program: Program, hook: Hook, finish: Finish, devices: tuple[Device, ...], key: str | None
    ) -> None:
        hoisted = hoist(program)
        self.program, self.laid_out = hoisted.rest, hoisted.laid_out
        rest = hoisted.rest  # a closure over `self` would be a cycle, which keeps the weights in memory
        self.setup = Evaluator(hoisted.setup, hook)
        self.single = Evaluator(self.program, hook)
        self.traceable = True
        self._device, self._key = devices[0], key
        self._setups: dict[str | None, Any] = {}  # by the types of the arguments

        def conclude(result: Result, setup_notes: Any) -> tuple[Any, dict[Check, Any]]:
            return finish(result._replace(notes=setup_notes | result.notes)), result.faults

        def per_record(shared: tuple[Arguments, Any], inputs: tuple[Any, ...]) -> Any:
            return conclude(evaluate(rest, hook, shared[0], inputs, {}), shared[1])

        self.conclude = jax.jit(conclude)
        self.batched = Batched(per_record, devices, program.compile_options, key)

    def run_setup(self, arguments: Arguments) -> Result:
        program, types = self.setup.program, self._key and key_of(types_of(arguments))
        if types and types not in self._setups:

            def build(jitted: Any) -> Any:
                return jitted.lower(arguments, (), {}).compile(program.compile_options)

            function, facts = partial(evaluate, program, self.setup.hook), ("setup", self._key, types)
            try:
                self._setups[types] = disk_cache.load_or_compile(function, build, (self._device,), facts)
            except NeedsValues:
                self._setups[types] = self.setup
        return self._setups.get(types, self.setup)(arguments, (), {})
