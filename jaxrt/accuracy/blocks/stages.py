"""Cut a graph into stages that each end at the input of some layers, and carry records through them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...graph.batch import Batch
from ...graph.edit.draft import Draft, Op, Value
from ...runtime.runner import RunOptions, output_runner
from ..layers import layer_input
from .parts import OWN, Constants, Parts

_MEASURING = ("SHAPE", "RANK")


@dataclass(frozen=True)
class Stage:
    """`ops` make the input of `layers` from what earlier stages left. `live` is what is left after it."""

    ops: list[Op]
    inputs: list[Value]
    outputs: list[Value]
    live: set[Value]
    layers: list[Op]

    def skip_of(self, layer: Op) -> Value | None:
        """What the layer's result is added to, as in a residual connection."""
        result = layer.outputs[0]
        (add, *others) = result.readers
        if others or add.kind != "ADD" or layer.activation != "NONE":
            return None
        fitting = (v for v in add.sources if v in self.live and v.tensor.signature == result.tensor.signature)
        return next(fitting, None)


def obstacle(draft: Draft) -> str | None:
    """Why the subgraph cannot run in stages."""
    for op in draft.operators():
        if op.has_effects or any(not value.type.is_numeric for value in op.operands):
            return f"its {op.operator.label} keeps state or runs another subgraph"
        if any(value.is_quantized for value in op.operands):
            return "a part of it is already quantized"
    return None


def stages_for(draft: Draft, layers: Sequence[Op]) -> list[Stage]:
    """Layers that multiply the same rows share a stage. `layers` are in the order of the draft."""
    ops = draft.operators()
    position = {op: number for number, op in enumerate(ops)}
    groups: dict[object, list[Op]] = {}
    for op in layers:
        groups.setdefault(layer_input(op) if op.kind == "FULLY_CONNECTED" else op, []).append(op)
    # Shapes must be known while a stage is compiled, so each stage works out those that it needs.
    repeated: set[Op] = set()
    for op in ops:
        is_derived = all(value.is_constant or value.producer in repeated for value in op.sources)
        if op.kind in _MEASURING or (is_derived and not any(value.is_float for value in op.outputs)):
            repeated.add(op)

    done, live, stages = set[Op](), set(draft.inputs), []
    for group in groups.values():
        needed, pending = set[Op](), [layer_input(group[0])]
        while pending:
            if (writer := pending.pop().producer) and writer not in done and writer not in needed:
                needed.add(writer)
                pending += writer.sources
        own = sorted(needed, key=position.__getitem__)
        inputs = list(dict.fromkeys(value for op in own for value in op.sources if value in live))
        done |= needed - repeated
        made = [value for op in own if op in done for value in op.outputs]
        live = {value for value in (*live, *made) if not done.issuperset(value.readers)}
        stages.append(Stage(own, inputs, [value for value in made if value in live], live, group))
    return stages


class Stream:
    """The live tensors of some records, as one array for each batch."""

    def __init__(self, draft: Draft, batches: Sequence[Batch], parts: Parts, settings: RunOptions) -> None:
        self._batches, self._parts = batches, parts
        self._settings = replace(settings, total_records=sum(batch.count for batch in batches))
        self.values = {value: [batch.inputs[n] for batch in batches] for n, value in enumerate(draft.inputs)}

    def advance(self, stage: Stage, constants: Constants = OWN) -> None:
        if stage.ops:
            model = self._parts.model(stage.ops, stage.inputs, stage.outputs, constants)
            runner, made = output_runner(model, self._settings), []
            for number, batch in enumerate(self._batches):
                whole = replace(batch, inputs=tuple(self.values[value][number] for value in stage.inputs))
                pieces = [
                    outputs for _, outputs in runner.stream(whole.split(runner.batch_size(whole.shapes)))
                ]
                made.append([np.concatenate(column) for column in zip(*pieces, strict=True)])
            self.values |= {value: [each[n] for each in made] for n, value in enumerate(stage.outputs)}
        self.values = {value: arrays for value, arrays in self.values.items() if value in stage.live}

    def rows(self, value: Value) -> np.ndarray:
        """[rows, channels], over all records."""
        arrays = [x.reshape(-1, x.shape[-1]) for x in self.values[value]]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
