"""The state of one evaluation, the hook that sees every tensor, and the errors that kernels report."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import DataError
from ..graph.names import Place
from ..ops.core.node import Node
from .program import Program, Slot

Check = tuple[int, int, str]
"""A kernel's requirement: subgraph, operator position, message."""


class Freedom(IntEnum):
    """What a hook lets the speed passes do. Each level includes those before it."""

    NONE = 0
    BYPASS = 1  # it changes no value, so a step may read an equal tensor that the hook has not seen
    GUARD = 2  # kernels for finite values may run if they check that themselves, which is slow to compile
    ASSUME_FINITE = 3  # it throws a record's results away if a value is not finite


@dataclass(frozen=True)
class Hook:
    """Sees each subgraph input and operator output. This one does nothing; subclasses override."""

    @property
    def freedom(self) -> Freedom:
        return Freedom.GUARD if type(self) is Hook else Freedom.NONE

    def visit(self, place: Place, value: Any, extras: Any) -> tuple[Any, Any]:
        """Return the value that later operators read, and a note (a pytree of arrays) or None."""
        return value, None

    def treatment(self, place: Place) -> Hashable:
        """Equal for places that `visit` cannot tell apart. Only then is a repeated block compiled once."""
        return None if type(self) is Hook else place

    def unstack(self, places: Sequence[Place], notes: Any) -> dict[Place, Any]:
        """The note of each place, from one whose arrays have a row for each."""
        leaves, tree = jax.tree.flatten(notes)
        columns = [jnp.unstack(leaf) for leaf in leaves]
        return {place: jax.tree.unflatten(tree, [c[n] for c in columns]) for n, place in enumerate(places)}

    def merge(self, first: Any, second: Any) -> Any:
        """One note for two executions of a tensor, as in a loop."""
        return jax.tree.map(jnp.add, first, second)

    def blank(self, like: Any) -> Any:
        """The note of a tensor that was not computed: merging it changes nothing."""
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), like)


class Arguments(NamedTuple):
    """The traced values that are the same for every record."""

    constants: Mapping[Slot, Any]
    extras: Any = None  # the hook's own


class Result(NamedTuple):
    outputs: tuple[Any, ...]
    state: dict[str, Any]
    notes: dict[Place, Any]
    faults: dict[Check, Any]  # True where a requirement did not hold


@dataclass
class Frame:
    program: Program
    hook: Hook
    arguments: Arguments
    state: dict[str, Any]
    notes: dict[Place, Any] = field(default_factory=dict)
    faults: dict[Check, Any] = field(default_factory=dict)
    # False while, under vmap, a record runs a branch that it does not take or an iteration past its last.
    is_active: Any = True

    def read(self, values: Mapping[Slot, Any], slot: Slot | None) -> Any:
        program = self.program
        if slot is None:
            return None
        if slot in values:
            return values[slot]
        if slot in program.state_names:
            name = program.state_names[slot]
            return self.state.get(name, program.fresh_state[name])
        return program.inline[slot] if slot in program.inline else self.arguments.constants[slot]

    def absorb(self, notes: Mapping[Place, Any], faults: Mapping[Check, Any]) -> None:
        for place, note in notes.items():
            self.notes[place] = self.hook.merge(self.notes[place], note) if place in self.notes else note
        for check, failed in faults.items():
            self.faults[check] = self.faults[check] | failed if check in self.faults else failed

    def fork(self, state: dict[str, Any], when: Any = True) -> "Frame":
        """A frame for a branch or loop body, whose traced values must not leak into this one."""
        return Frame(self.program, self.hook, self.arguments, dict(state), is_active=self.is_active & when)

    def result(self, outputs: tuple[Any, ...]) -> Result:
        return Result(outputs, self.state, self.notes, self.faults)


def fault_error(program: Program, check: Check, record: int | None = None) -> DataError:
    subgraph, position, message = check
    where = "" if record is None else f"record {record}: "
    return DataError(f"{where}{Node(program.graph, subgraph, position).describe()}: {message}")


def raise_faults(program: Program, faults: Mapping[Check, Any], record: int | None = None) -> None:
    """For one record's faults. Under a caller's jit or vmap nothing can be raised."""
    for check, failed in faults.items():
        if not isinstance(failed, jax.core.Tracer) and failed:
            raise fault_error(program, check, record)


def any_fault(faults: Mapping[Check, Any]) -> Any:
    return reduce(or_, faults.values(), np.False_)


def with_faults_as_nan(result: Result) -> Result:
    """Under a caller's jit a fault cannot be raised, so make the values NaN, or an integer's extreme."""
    hidden = {check: failed for check, failed in result.faults.items() if isinstance(failed, jax.core.Tracer)}
    if not hidden:
        return result
    failed = any_fault(hidden)

    def spoil(value: Any) -> Any:
        kind = value.dtype.type
        if jnp.issubdtype(kind, jnp.inexact):
            return value * jnp.where(failed, kind(np.nan), kind(1))
        # What JAX itself gives for an index out of range.
        mark = True if kind is np.bool_ else jnp.iinfo(kind).min or jnp.iinfo(kind).max
        return jnp.where(failed, kind(mark), value)

    return Result._make((*jax.tree.map(spoil, result[:3]), result.faults))
