"""A space is a set of tensors that can turn together, with the constants that write to it and read it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...graph.edit.draft import Op, Value
from ...optimizer.building import derived, stored

ROTATED = "/rotated"


class Operand(NamedTuple):
    """A constant whose vectors along `axis` lie in a space: all of each, or the entries at `channels`."""

    op: Op
    position: int
    axis: int
    channels: tuple[int, ...] | None = None

    @property
    def constant(self) -> Value:
        value = self.op.input(self.position)
        assert value is not None
        return value

    def vectors(self) -> np.ndarray:
        values = np.moveaxis(self.constant.tensor.data, self.axis, -1)
        values = values if self.channels is None else values[..., list(self.channels)]
        return values.reshape(-1, values.shape[-1])


@dataclass
class Space:
    size: int
    values: list[Value] = field(default_factory=list)
    operands: list[Operand] = field(default_factory=list)

    @property
    def layers(self) -> list[Op]:
        return [o.op for o in self.operands if o.op.kind == "FULLY_CONNECTED" and o.position == 1]


Turned = dict[tuple[Value, int, tuple[int, ...] | None], Value]
"""What each constant has become, so that one which several operators read stays one."""


def rotate(space: Space, matrix: np.ndarray, turned: Turned) -> None:
    """Each vector v of the space becomes v @ matrix, which leaves every product of two as it was."""
    for operand in space.operands:
        old, axis = operand.constant, operand.axis
        key = old, axis % len(old.tensor.shape), operand.channels
        if key not in turned:
            values = np.moveaxis(old.tensor.data, axis, -1)
            if operand.channels is None:
                values = values @ matrix
            else:
                values = values.copy()
                values[..., list(operand.channels)] = values[..., list(operand.channels)] @ matrix
            turned[key] = stored(old.name.removesuffix(ROTATED) + ROTATED, np.moveaxis(values, -1, axis))
        operand.op.inputs[operand.position] = turned[key]
    for value in space.values:
        if not value.name.endswith(ROTATED):
            value.tensor = derived(value, ROTATED, None, None).tensor
