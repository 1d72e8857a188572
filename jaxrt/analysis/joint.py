"""Two models as one graph, so that one compiled call runs both and compares them.

Beside the two, the graph holds each layer of the second model alone: its operator, with its own weights
and its own rounding of the result, on the values that the first model has at its inputs. Those inputs are
not rounded. That rounding belongs to the layer before, and would make a sound layer look as bad as it.
"""

from dataclasses import dataclass, replace

from ..graph import Graph, Operator, Subgraph, Tensor, TensorType, Usage
from ..ops.core.registry import KERNELS
from ..ops.quantized.values import real_values, table
from ..ops.quantized.via_float import is_real
from ..runtime.program import CONTROL_KINDS, RESOURCE_KINDS
from .grids import keeps_grid, reads_stored_values
from .matching import CONVERSIONS, Matching, holds_reals, varying
from .structure import before_softmax, rearranged


@dataclass(frozen=True)
class Probe:
    """Positions among the joint graph's outputs. `alone` is None where a layer cannot be run so."""

    first: int
    second: int
    alone: int | None = None
    grid: Tensor | None = None  # `alone` is still to be rounded as this tensor is
    may_hold_masks: bool = False


@dataclass(frozen=True)
class Joint:
    """The graph takes the first model's inputs, then their partners in the second."""

    graph: Graph
    inputs: tuple[int, ...]  # where the first model's inputs are among the outputs
    outputs: tuple[Probe, ...]
    layers: dict[int, Probe]  # by position in `Matching.real_layers`
    copies: dict[int, int]  # the rest of those, each with the layer whose sums it has


def join(first: Graph, first_entry: int, second: Graph, second_entry: int, matching: Matching) -> Joint:
    ours = _moved(first, 1, "first")
    theirs = _moved(second, 1 + len(ours), "second")
    builder = _Builder(ours[first_entry], theirs[second_entry])
    offset = builder.offset
    builder.add_layers_alone(matching)
    exposed: dict[int, int] = {}

    def expose(index: int) -> int:
        return exposed.setdefault(index, len(exposed))

    def probe(a: Tensor, b: Tensor) -> Probe:
        return Probe(expose(a.index), expose(offset + b.index))

    def layer_probe(a: Tensor, b: Tensor) -> Probe:
        both = replace(probe(a, b), may_hold_masks=a.index in masked)
        if (result := builder.alone.get(b.index)) is None:
            return both
        alone, grid = builder.last_rounding.get(result, (result, None))  # cheaper on a sample
        return replace(both, alone=expose(alone), grid=grid)

    masked = before_softmax(ours[first_entry])
    copies = rearranged(ours[first_entry], theirs[second_entry], matching.real_layers)
    outputs = tuple(probe(a, b) for a, b in matching.outputs)
    layers = {
        n: layer_probe(a[-1], b[-1]) for n, (a, b) in enumerate(matching.real_layers) if n not in copies
    }
    inputs = (*(a.index for a, _ in matching.inputs), *(offset + b.index for _, b in matching.inputs))
    seen = tuple(expose(a.index) for a, _ in matching.inputs)
    main = Subgraph(tuple(builder.tensors), tuple(builder.operators), inputs, tuple(exposed))
    return Joint(Graph((main, *ours, *theirs)), seen, outputs, layers, copies)


def _moved(graph: Graph, offset: int, owner: str) -> list[Subgraph]:
    """The subgraphs as they must be from position `offset` on, with resource variables of their own."""

    def moved(op: Operator) -> Operator:
        changed = {k: v + offset for k, v in op.options.items() if k.endswith("_subgraph_index")}
        if op.kind == "VAR_HANDLE":
            changed["container"] = f"{owner}/{op.options.get('container') or ''}"
        return replace(op, options={**op.options, **changed}) if changed else op

    return [replace(s, operators=tuple(map(moved, s.operators))) for s in graph.subgraphs]


class _Builder:
    """Tensors of the second model are passed as they are; an int is an index in the joint graph."""

    def __init__(self, first: Subgraph, second: Subgraph) -> None:
        self.offset = len(first.tensors)
        self.tensors = [*first.tensors, *map(self._shifted_tensor, second.tensors)]
        self.operators = [*first.operators, *map(self._shifted_operator, second.operators)]
        self.alone: dict[int, int] = {}  # by index in the second model: the rounded result, as real numbers
        self.last_rounding: dict[int, tuple[int, Tensor]] = {}  # from a result to what it was before
        self._second = second
        self._reference: dict[int, int] = {}  # by the same index: the first model's tensor

    def add_layers_alone(self, matching: Matching) -> None:
        if not matching.layers:
            return
        second, live = self._second, varying(self._second)
        self._reference = {b[-1].index: a[-1].index for a, b in matching.layers}
        for a, b in matching.inputs:
            self.alone[b.index] = (
                self._rounded(self._real(a.index), b) if holds_reals(a) else self.offset + b.index
            )
        for op in second.operators:
            if op.kind in CONTROL_KINDS + RESOURCE_KINDS or live.isdisjoint(op.outputs):
                continue
            if op.kind in CONVERSIONS and self._is_plain_conversion(op):
                source, target = op.inputs[0], second.tensors[op.outputs[0]]
                if source in self._reference or source in self.alone:
                    self.alone[target.index] = self._rounded(self._fed(second.tensors[source]), target)
            elif not reads_stored_values(op, second.tensors):
                self._add_operator(op)

    def _is_plain_conversion(self, op: Operator) -> bool:
        return all(holds_reals(self._second.tensors[index]) for index in (op.inputs[0], op.outputs[0]))

    def _add_operator(self, op: Operator) -> None:
        tensors, kernel = self._second.tensors, KERNELS[op.label]
        on_integers = any(
            is_real(tensors[i]) and tensors[i].usage is not Usage.CONSTANT
            for i in (*op.inputs, *op.outputs)
            if i >= 0
        )
        inputs = []
        for position, index in enumerate(op.inputs):
            tensor = tensors[index]
            if index < 0:
                inputs.append(index)
            elif tensor.usage not in (Usage.CONSTANT, Usage.VARIABLE):
                inputs.append(self._fed(tensor))
            elif on_integers and (is_real(tensor) or (tensor.is_quantized and position in kernel.weights)):
                stored = as_float(tensor)
                values = None if tensor.raw is None else real_values(tensor, tensors)
                inputs.append(self._new(stored if values is None else stored.with_data(values)))
            elif position in kernel.mutates:
                inputs.append(self._new(tensor))
            else:
                inputs.append(self.offset + index)
        results = [tensors[index] for index in op.outputs if index >= 0]
        is_wide = [t.is_quantized and on_integers and bool(kernel.weights) for t in results]
        outputs = [
            self._new(as_float(t) if is_real(t) or wide else t)
            for t, wide in zip(results, is_wide, strict=True)
        ]
        self.operators.append(replace(op, inputs=tuple(inputs), outputs=tuple(outputs), intermediates=()))
        for tensor, index, wide in zip(results, outputs, is_wide, strict=True):
            if wide and not is_real(tensor):  # its readers take the stored integers
                index = self._converted("QUANTIZE", index, tensor)
            elif not keeps_grid(op, tensor, tensors):
                index = self._rounded(index, tensor)
            self.alone[tensor.index] = index

    def _fed(self, tensor: Tensor) -> int:
        """What a layer alone reads in place of `tensor`."""
        if tensor.index in self._reference:
            index = self._real(self._reference[tensor.index])
        else:
            index = self._real(self.alone.get(tensor.index, self.offset + tensor.index))
        if tensor.type.is_float and self.tensors[index].type is not tensor.type:
            return self._converted("CAST", index, tensor)
        return index

    def _real(self, index: int) -> int:
        tensor = self.tensors[index]
        return self._converted("DEQUANTIZE", index, as_float(tensor)) if is_real(tensor) else index

    def _rounded(self, index: int, like: Tensor) -> int:
        if is_real(like):
            rounded = self._real(self._converted("QUANTIZE", index, like))
            if not table(like)[0].ndim:
                self.last_rounding[rounded] = index, like
            return rounded
        if like.type.is_float and self.tensors[index].type is not like.type:
            return self._converted("CAST", index, like)
        return index

    def _converted(self, kind: str, index: int, like: Tensor) -> int:
        self.operators.append(Operator(kind, (index,), (self._new(like),)))
        return len(self.tensors) - 1

    def _new(self, tensor: Tensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def _shifted(self, index: int) -> int:
        return index + self.offset if index >= 0 else index

    def _shifted_operator(self, op: Operator) -> Operator:
        inputs, outputs, intermediates = (
            tuple(map(self._shifted, indices)) for indices in (op.inputs, op.outputs, op.intermediates)
        )
        return replace(op, inputs=inputs, outputs=outputs, intermediates=intermediates)

    def _shifted_tensor(self, tensor: Tensor) -> Tensor:
        stored = tensor.quantization
        if stored is None or stored.details_type != "BlockwiseQuantization":
            return tensor
        moved = {name: self._shifted(stored.details[name]) for name in ("scales", "zero_points")}
        return replace(tensor, quantization=replace(stored, details={**stored.details, **moved}))


def as_float(tensor: Tensor) -> Tensor:
    return replace(tensor, type=TensorType.FLOAT32, raw=None, quantization=None, sparsity=None)
