"""Pair the tensors of two models that stand for the same values."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..errors import ModelError
from ..graph import Subgraph, Tensor, Usage
from ..ops.quantized.via_float import is_real
from ..runtime.program import CONTROL_KINDS, RESOURCE_KINDS

CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")

Chain = tuple[Tensor, ...]
"""An input or an operator's output, then the QUANTIZE and DEQUANTIZE results that take its place."""


@dataclass(frozen=True)
class Matching:
    """Pairs of (first model's, second model's), in the first model's order."""

    inputs: tuple[tuple[Tensor, Tensor], ...]
    outputs: tuple[tuple[Tensor, Tensor], ...]
    layers: tuple[tuple[Chain, Chain], ...]
    unmatched: tuple[tuple[str, ...], tuple[str, ...]]

    @property
    def real_layers(self) -> list[tuple[Chain, Chain]]:
        """The layers of real numbers, which get metrics. The others hold indices and the like."""
        return [(ours, theirs) for ours, theirs in self.layers if holds_reals(ours[0])]


def match(first: Subgraph, second: Subgraph, *, with_layers: bool) -> Matching:
    ours, theirs = _chains(first), _chains(second)
    partner = _by_name(ours, theirs)
    inputs = _ends("inputs", first.input_tensors, second.input_tensors, ours, theirs, partner)
    outputs = _ends("outputs", first.output_tensors, second.output_tensors, ours, theirs, partner)
    if not with_layers:
        return Matching(inputs, outputs, (), ((), ()))
    for a, b in (*inputs, *outputs):  # converters rename these
        if a.index in ours and b.index in theirs and theirs[b.index] not in partner.values():
            partner.setdefault(ours[a.index], theirs[b.index])
    layers = tuple(
        (chain, partner[chain])
        for chain in dict.fromkeys(ours.values())
        if chain in partner and _alike(chain[-1], partner[chain][-1])
    )

    def left_over(chains: dict[int, Chain], side: int) -> tuple[str, ...]:
        matched = {pair[side] for pair in layers}
        return tuple(
            c[0].name for c in dict.fromkeys(chains.values()) if c not in matched and holds_reals(c[0])
        )

    return Matching(inputs, outputs, layers, (left_over(ours, 0), left_over(theirs, 1)))


def holds_reals(tensor: Tensor) -> bool:
    return tensor.type.is_float or is_real(tensor)


def varying(subgraph: Subgraph) -> set[int]:
    """The tensors that depend on an input or on state, not only on constants."""
    found = {t.index for t in subgraph.tensors if t.usage in (Usage.INPUT, Usage.VARIABLE)}
    for op in subgraph.operators:
        if op.kind in CONTROL_KINDS + RESOURCE_KINDS or not found.isdisjoint(op.inputs):
            found.update(index for index in op.outputs if index >= 0)
    return found


def _chains(subgraph: Subgraph) -> dict[int, Chain]:
    """Each tensor's chain, by the tensor's index, in the order of execution."""
    live = varying(subgraph)

    def follow(tensor: Tensor) -> Iterator[Tensor]:
        yield tensor
        while len(tensor.used_by) == 1 and tensor.index not in subgraph.outputs:
            reader = subgraph.operators[tensor.used_by[0]]
            if reader.kind not in CONVERSIONS or not holds_reals(subgraph.tensors[reader.outputs[0]]):
                return
            yield (tensor := subgraph.tensors[reader.outputs[0]])

    chains: dict[int, Chain] = {}
    for index in (*subgraph.inputs, *(index for op in subgraph.operators for index in op.outputs)):
        tensor = subgraph.tensors[index]
        if index in live and index not in chains and tensor.type.is_numeric:
            chain = tuple(follow(tensor)) if holds_reals(tensor) else (tensor,)
            chains.update({link.index: chain for link in chain})
    return chains


def _by_name(ours: dict[int, Chain], theirs: dict[int, Chain]) -> dict[Chain, Chain]:
    """A name that repeats matches in order, if both models have it equally often."""

    def named(chains: dict[int, Chain]) -> dict[str, list[Chain]]:
        table: dict[str, list[Chain]] = {}
        for chain in dict.fromkeys(chains.values()):
            for name in dict.fromkeys(tensor.name for tensor in chain):
                table.setdefault(name, []).append(chain)
        return table

    partner: dict[Chain, Chain] = {}
    candidates, taken = named(theirs), set()
    for name, chains in named(ours).items():
        if len(chains) == len(candidates.get(name, ())):
            for chain, other in zip(chains, candidates[name], strict=True):
                if chain not in partner and other not in taken:
                    partner[chain] = other
                    taken.add(other)
    return partner


def _ends(
    what: str,
    first: tuple[Tensor, ...],
    second: tuple[Tensor, ...],
    ours: dict[int, Chain],
    theirs: dict[int, Chain],
    partner: dict[Chain, Chain],
) -> tuple[tuple[Tensor, Tensor], ...]:
    """Pair the inputs or the outputs: by name if that settles all of them, and by position otherwise."""
    if len(first) != len(second):
        found = (", ".join(tensor.describe() for tensor in side) or "none" for side in (first, second))
        raise ModelError(
            "the models have different numbers of {}: the first has {}, and the second has {}. "
            "Compare a model with one that was made from it.".format(what, *found)
        )
    by_chain = {theirs[tensor.index]: tensor for tensor in second if tensor.index in theirs}
    named = [by_chain.get(partner.get(ours.get(tensor.index, ()), ())) for tensor in first]
    if None not in named and len(set(named)) == len(named):
        second = tuple(tensor for tensor in named if tensor)
    return tuple(zip(first, second, strict=True))


def _alike(a: Tensor, b: Tensor) -> bool:
    same_kind = (holds_reals(a) and holds_reals(b)) or a.type is b.type
    if not (a.shape and b.shape):  # a file need not declare shapes
        return same_kind
    return same_kind and (
        len(a.shape) == len(b.shape)
        and all(m == n or -1 in (m, n) for m, n in zip(a.signature, b.signature, strict=True))
    )
