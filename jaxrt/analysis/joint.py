"""Join two models into one graph, so that one compiled call runs both and compares them.

Beside the two, the graph holds each layer of the second model alone: its operator, with its own weights
and its own rounding of the result, on the values that the first model has at its inputs. Those inputs are
not rounded. That rounding belongs to the layer before, and would make a sound layer look as bad as it.
"""

from dataclasses import dataclass, replace

from ..graph import Graph, Operator, Subgraph, Tensor, TensorType, Usage
from ..graph.edit.draft import Draft, Op, Value, computed
from ..graph.edit.opening import close_draft
from ..ops.core.registry import KERNELS
from ..ops.quantized.values import real_values, table
from ..ops.quantized.via_float import is_real
from ..runtime.program import CONTROL_KINDS, RESOURCE_KINDS
from .matching import CONVERSIONS, Matching, holds_reals, varying
from .scales import keeps_scale, reads_stored_values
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
    joint, other = Draft(ours[first_entry]), Draft(theirs[second_entry])
    layers_alone = _LayersAlone(joint, other, matching)
    exposed: dict[Value, int] = {}

    def expose(value: Value) -> int:
        return exposed.setdefault(value, len(exposed))

    def probe(a: Tensor, b: Tensor) -> Probe:
        return Probe(expose(joint.values[a.index]), expose(other.values[b.index]))

    def layer_probe(a: Tensor, b: Tensor) -> Probe:
        both = replace(probe(a, b), may_hold_masks=a.index in masked)
        if (result := layers_alone.results.get(other.values[b.index])) is None:
            return both
        alone, grid = layers_alone.last_rounding.get(result, (result, None))  # cheaper on a sample
        return replace(both, alone=expose(alone), grid=grid)

    masked = before_softmax(ours[first_entry])
    copies = rearranged(ours[first_entry], theirs[second_entry], matching.real_layers)
    outputs = tuple(probe(a, b) for a, b in matching.outputs)
    layers = {
        n: layer_probe(a[-1], b[-1]) for n, (a, b) in enumerate(matching.real_layers) if n not in copies
    }
    joint.inputs = [joint.values[a.index] for a, _ in matching.inputs]
    seen = tuple(map(expose, joint.inputs))
    joint.inputs += [other.values[b.index] for _, b in matching.inputs]
    joint.originals += other.originals
    joint.outputs, other.outputs = list(exposed), []
    main, _ = close_draft(joint)
    return Joint(Graph((main, *ours, *theirs)), seen, outputs, layers, copies)


def _moved(graph: Graph, offset: int, owner: str) -> list[Subgraph]:
    """The subgraphs as they must be from position `offset` on, with resource variables of their own."""

    def moved(op: Operator) -> Operator:
        changed = {k: v + offset for k, v in op.options.items() if k.endswith("_subgraph_index")}
        if op.kind == "VAR_HANDLE":
            changed["container"] = f"{owner}/{op.options.get('container') or ''}"
        return replace(op, options={**op.options, **changed}) if changed else op

    return [replace(s, operators=tuple(map(moved, s.operators))) for s in graph.subgraphs]


class _LayersAlone:
    """`results` has, for a tensor of the second model, its layer's rounded result alone, as real numbers."""

    def __init__(self, first: Draft, second: Draft, matching: Matching) -> None:
        self.results: dict[Value, Value] = {}
        self.last_rounding: dict[Value, tuple[Value, Tensor]] = {}  # from a result to what it was before
        self._tensors = second.subgraph.tensors
        self._reference = {second.values[b[-1].index]: first.values[a[-1].index] for a, b in matching.layers}
        if not matching.layers:
            return
        for a, b in matching.inputs:
            own = second.values[b.index]
            self.results[own] = self._rounded(_real(first.values[a.index]), b) if holds_reals(a) else own
        live = varying(second.subgraph)
        for op in second.originals:
            if op.kind in CONTROL_KINDS + RESOURCE_KINDS or live.isdisjoint(op.operator.outputs):
                continue
            if op.kind in CONVERSIONS and all(holds_reals(value.tensor) for value in op.operands):
                source, target = op.sources[0], op.outputs[0]
                if source in self._reference or source in self.results:
                    self.results[target] = self._rounded(self._fed(source), target.tensor)
            elif not reads_stored_values(op.operator, self._tensors):
                self._add_operator(op)

    def _add_operator(self, op: Op) -> None:
        kernel = KERNELS[op.operator.label]
        on_integers = any(is_real(value.tensor) and not value.is_constant for value in op.operands)

        def operand(position: int, value: Value) -> Value:
            tensor = value.tensor
            if tensor.usage not in (Usage.CONSTANT, Usage.VARIABLE):
                return self._fed(value)
            if on_integers and (is_real(tensor) or (tensor.is_quantized and position in kernel.weights)):
                real = as_float(tensor)
                return Value(
                    real if tensor.raw is None else real.with_data(real_values(tensor, self._tensors))
                )
            return value.copy() if position in kernel.mutates else value

        stored = [value.tensor for value in op.outputs]
        is_wide = [t.is_quantized and on_integers and bool(kernel.weights) for t in stored]
        outputs = [
            Value(as_float(t) if is_real(t) or wide else t) for t, wide in zip(stored, is_wide, strict=True)
        ]
        inputs = [value and operand(position, value) for position, value in enumerate(op.inputs)]
        Op(op.operator, inputs, outputs, None)
        for original, result, wide in zip(op.outputs, outputs, is_wide, strict=True):
            if wide and not is_real(original.tensor):  # its readers take the stored integers
                result = _converted("QUANTIZE", result, original.tensor)
            elif not keeps_scale(op.operator, original.tensor, self._tensors):
                result = self._rounded(result, original.tensor)
            self.results[original] = result

    def _fed(self, value: Value) -> Value:
        """What a layer alone reads in place of `value`."""
        return _cast(_real(self._reference.get(value) or self.results.get(value, value)), value.tensor)

    def _rounded(self, value: Value, like: Tensor) -> Value:
        if not is_real(like):
            return _cast(value, like)
        rounded = _real(_converted("QUANTIZE", value, like))
        if not table(like)[0].ndim:
            self.last_rounding[rounded] = value, like
        return rounded


def _real(value: Value) -> Value:
    return _converted("DEQUANTIZE", value, as_float(value.tensor)) if is_real(value.tensor) else value


def _cast(value: Value, like: Tensor) -> Value:
    return _converted("CAST", value, like) if like.type.is_float and value.type is not like.type else value


def _converted(kind: str, value: Value, like: Tensor) -> Value:
    return computed(Value(like), Operator(kind, (), ()), [value])


def as_float(tensor: Tensor) -> Tensor:
    return replace(tensor, type=TensorType.FLOAT32, raw=None, quantization=None, sparsity=None)
