"""Compile a program and a hook into a function of one record."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import jax

from .. import limits
from ..ops.core.registry import NeedsValues
from .evaluation import evaluate
from .frame import Arguments, Frame, Hook, Result
from .program import Program
from .staging import Staged

_LIMITS = jax.make_user_context()  # they are compiled in, so other limits must not find that code cached


def numerics(program: Program) -> AbstractContextManager[Any]:
    """The JAX settings under which a program is traced and called, whatever the caller's are."""
    stack = ExitStack()
    stack.enter_context(jax.numpy_rank_promotion("allow"))
    stack.enter_context(jax.numpy_dtype_promotion("standard"))
    stack.enter_context(jax.default_matmul_precision(program.precision))
    stack.enter_context(_LIMITS(limits.current()))
    if program.needs_x64:
        stack.enter_context(jax.enable_x64(True))
    return stack


class Evaluator:
    """One jitted call if the whole graph can be traced, and staged otherwise. Call it under `numerics`."""

    def __init__(self, program: Program, hook: Hook) -> None:
        self.program, self.hook = program, hook
        self._whole = jax.jit(partial(evaluate, program, hook), compiler_options=program.compile_options)
        self._staged: Staged | None = None

    def __call__(self, arguments: Arguments, inputs: Sequence[Any], state: dict[str, Any]) -> Result:
        if self._staged is None:
            try:
                return self._whole(arguments, tuple(inputs), state)
            except NeedsValues:
                self._staged = Staged(self.program, self.hook)
        result, log = self._staged(arguments, inputs, state)
        merged = Frame(self.program, self.hook, arguments, result.state, faults=result.faults)
        for notes in log:
            merged.absorb(notes, {})
        return merged.result(jax.tree.map(jax.numpy.asarray, result.outputs))
