"""The rewrites between a float model and its integer one, which the latter notes so they can be redone.

A tensor's name stands for its values. So the rewritten float model is what an integer one is compared with.
"""

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from ..errors import ModelError, UnsupportedError
from ..graph import Graph, Metadata
from ..graph.edit.draft import Draft, Op, Range, Value
from ..graph.edit.opening import close_drafts, open_drafts
from ..graph.kinds import COPYING, kinds
from ..graph.names import unique_names
from ..optimizer.building import TRANSPOSED
from ..optimizer.passes import optimize_graph
from ..quantization.counterparts import count_shared_layers
from ..quantization.embeddings import with_tied_heads
from ..quantization.preparation import open_float_drafts, quantized_activation
from ..quantization.schemes import TARGETS
from ..quantization.settings import choice
from .equalization import equalized
from .scaling.noise import FACTOR_STEPS
from .scaling.regions import Regions, Wide

NOTE, VERSION = "jaxrt_rewrites", 1
Setting = TypeVar("Setting")
_MOVING = COPYING | kinds("PAD PADV2 DEQUANTIZE DENSIFY")
_CHANGING_WEIGHTS = ("weights", "siblings", "products")  # families of rules


@dataclass(frozen=True)
class Scaling:
    offsets: Mapping[str, int]  # those of a `Region`
    factors: np.ndarray
    ranges: Mapping[str, Range] = field(default_factory=dict)  # of the tensors once they are scaled


@dataclass(frozen=True)
class Plan:
    """For the entry subgraph of an optimized model. An operator goes by the name of its first output."""

    wide_operators: frozenset[str] = frozenset()
    wide_ends: frozenset[str] = frozenset()
    scalings: tuple[Scaling, ...] = ()
    is_equalized: bool = False  # before it was optimized

    @classmethod
    def of(cls, wide: Wide, scalings: tuple[Scaling, ...] = ()) -> "Plan":
        operators = frozenset(op.outputs[0].name for op in wide if isinstance(op, Op) and op.outputs)
        return cls(operators, frozenset(end.name for end in wide if isinstance(end, Value)), scalings)

    def wide_in(self, draft: Draft) -> set[Op | Value]:
        ops = [op for op in draft.operators() if op.outputs and op.outputs[0].name in self.wide_operators]
        return {*ops, *(end for end in (*draft.inputs, *draft.outputs) if end.name in self.wide_ends)}


def optimized(graph: Graph, target: str) -> Graph:
    """With float32 weights, and a name of its own for each tensor but the inputs and outputs."""
    # Nothing folds into weights that two operators read, so a head that is tied first stays tied.
    graph = _optimized_alike(with_tied_heads(close_drafts(graph, open_float_drafts(graph))), target)
    ends = {(s, i) for s, subgraph in enumerate(graph.subgraphs) for i in subgraph.inputs + subgraph.outputs}
    tensors = {(s, i): (graph.subgraphs[s].tensors[i], name) for (s, i), name in unique_names(graph).items()}
    renamed = {
        p: replace(t, name=n) for p, (t, n) in tensors.items() if t.name != n and t.defined_by is not None
    }
    return graph.with_tensors({place: tensor for place, tensor in renamed.items() if place not in ends})


def _optimized_alike(graph: Graph, target: str) -> Graph:
    """Subgraphs that share layers must go on sharing them, though a rule may fit only one's shapes."""
    shared = count_shared_layers(graph)
    # That rule also folds into tables of positions, which only prefill has as constants.
    result, _ = optimize_graph(graph, target=target, skip=["fold_scalar_into_earlier_weights"] * (shared > 0))
    if shared and count_shared_layers(result) < shared:
        result, _ = optimize_graph(graph, target=target, skip=_CHANGING_WEIGHTS)
    return result


def rescale(draft: Draft, plan: Plan) -> tuple[set[Op | Value], dict[Op, np.ndarray]]:
    """Returns what is wide afterwards, and the factors by which each layer's input is now divided.

    A scaling that does not fit the draft is left out.
    """
    wide, named, regions = (
        plan.wide_in(draft),
        {value.name: value for value in draft.activations()},
        Regions(),
    )
    starts = [(named[first], s) for s in plan.scalings if (first := next(iter(s.offsets))) in named]
    found = [(regions.around(start, wide), scaling) for start, scaling in starts]
    found = [(r, s) for r, s in found if {value.name: at for value, at in r.offsets.items()} == s.offsets]
    divisors: dict[Op, np.ndarray] = {}
    for region, scaling in found:
        if region.is_free and region.depth == len(scaling.factors):
            ranges = {value: scaling.ranges.get(value.name) for value in region.offsets}
            for value, scaled in regions.rescale(region, scaling.factors, wide).items():
                scaled.update(quantization=None)
                if bounds := ranges[value]:
                    scaled.set_range(bounds)
                divisors |= dict.fromkeys(scaled.readers, region.part(scaling.factors, value))
    return wide, divisors


def with_note(graph: Graph, target: str, plan: Plan) -> Graph:
    """docs/quantization.md describes the format."""

    def packed(factors: np.ndarray) -> str:
        return base64.b64encode(np.rint(factors * FACTOR_STEPS).astype(np.uint8)).decode()

    note: dict[str, object] = {"version": VERSION, "target": target}
    if plan.is_equalized:
        note["equalized"] = True
    if plan.scalings:
        note["wide_operators"], note["wide_ends"] = sorted(plan.wide_operators), sorted(plan.wide_ends)
        note["scalings"] = [{"offsets": s.offsets, "factors": packed(s.factors)} for s in plan.scalings]
    entry = Metadata(NOTE, np.frombuffer(json.dumps(note, separators=(",", ":")).encode(), np.uint8))
    return replace(graph, metadata=(*(other for other in graph.metadata if other.name != NOTE), entry))


def noting_equalization(graph: Graph, target: str) -> Graph:
    _, plan = _note_of(graph) or (target, Plan())
    return with_note(graph, target, replace(plan, is_equalized=True))


def with_output_names(quantized: Graph, original: Graph) -> Graph:
    """Applications find an output by its name, which a conversion that they did not ask for must keep."""
    renamed = {}
    for s, (after, before) in enumerate(zip(quantized.subgraphs, original.subgraphs, strict=True)):
        for output, old in zip(after.output_tensors, before.output_tensors, strict=True):
            if output.name != old.name and old.defined_by is not None:
                for tensor in (
                    t for t in after.tensors if t.name == old.name and t.index not in after.outputs
                ):
                    renamed[s, tensor.index] = replace(tensor, name=f"{old.name}/{tensor.type}")
                renamed[s, output.index] = replace(output, name=old.name)
    return quantized.with_tensors(renamed)


def _note_of(graph: Graph) -> tuple[str, Plan] | None:
    def unpacked(text: str) -> np.ndarray:
        return np.maximum(np.frombuffer(base64.b64decode(text), np.uint8), 1) / FACTOR_STEPS

    for raw in (entry.raw for entry in graph.metadata if entry.name == NOTE and entry.raw is not None):
        try:
            note = json.loads(raw.tobytes())
            if note["version"] != VERSION:
                raise ValueError("it is of a later version; upgrade jaxrt")
            scalings = [Scaling(dict(s["offsets"]), unpacked(s["factors"])) for s in note.get("scalings", ())]
            wide = (frozenset(note.get(key, ())) for key in ("wide_operators", "wide_ends"))
            plan = Plan(next(wide), next(wide), tuple(s for s in scalings if s.offsets), "equalized" in note)
            return choice(note["target"], TARGETS, "target"), plan
        except (ValueError, KeyError, TypeError, RecursionError, UnsupportedError) as error:
            raise ModelError(f"the model's metadata '{NOTE}' cannot be read: {error}") from error
    return None


def rewritten_like(original: Graph, quantized: Graph, entry: int) -> Graph:
    """`original`, computing the same in the tensors that `quantized` has. Itself, if it does already."""
    note = _note_of(quantized)
    if note is None or _note_of(original) or _is_wholly_integer(original):
        return original
    graph = optimized(equalized(original) if note[1].is_equalized else original, note[0])
    drafts = open_drafts(graph)
    rescale(drafts[entry], note[1])
    return close_drafts(graph, drafts)


def _is_wholly_integer(graph: Graph) -> bool:
    ops = [op for draft in open_drafts(graph) for op in draft.operators()]
    return bool(quantized_activation(graph)) and all(any(v.is_quantized for v in op.operands) for op in ops)


def layers_after(before: Graph, after: Graph, layers: Mapping[str, Setting]) -> dict[str, Setting]:
    """Settings by layer name for `after`. One that was folded away passes its setting to what took it in.

    Where several become one, the last of `layers` counts.
    """
    known, heirs = {t.name for s in before.subgraphs for t in s.tensors}, dict[str, dict[str, str]]()
    for subgraph in after.subgraphs:
        for tensor in subgraph.tensors:
            name = tensor.name
            while name not in known and (cut := max(name.rfind("/"), name.rfind("#"))) >= 0:
                name = name[:cut]
            if tensor.defined_by is not None:
                heirs.setdefault(name, {})[tensor.name] = subgraph.operators[tensor.defined_by].kind

    def is_folded(value: Value) -> bool:
        own = heirs.get(value.name, {})
        is_kept = value.name in own or value.name + TRANSPOSED in own
        return not is_kept and not (value.producer and value.producer.kind in own.values())

    rank, settings = {name: number for number, name in enumerate(layers)}, dict[str, Setting]()
    starts = [v for draft in open_drafts(before) for v in draft.activations() if v.name in layers]
    for start in sorted(starts, key=lambda value: rank[value.name]):
        # What only moves values is dropped, and not folded: its reader does none of its work.
        computes = start.is_float and start.producer and start.producer.kind not in _MOVING
        pending = [start]
        for value in pending:
            settings |= dict.fromkeys(heirs.get(value.name, ()), layers[start.name])
            if computes and is_folded(value):
                pending += [out for op in value.readers for out in op.outputs if out not in pending]
    return settings
