"""Guess, from ties and shapes, which ends of two subgraphs hold a cache."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from ..graph import Graph, Tensor
from ..graph.ends import End, Tie, ends_of, entry_points
from .naming import holds_reals

ANY = -1  # a size that the file leaves open


class Slot(NamedTuple):
    """One tensor of the cache, which has an entry for each token along `axis`."""

    filled: End  # prefill's output
    past: End  # decode's input
    new: End  # decode's output: the whole cache, or only the new entry
    axis: int


def dims(tensor: Tensor) -> tuple[int, ...]:
    """With a batch of one, if that is left open."""
    sizes = tensor.signature
    return (1, *sizes[1:]) if len(sizes) > 1 and sizes[0] == ANY else sizes


def token_axis(many: Tensor, one: Tensor) -> int | None:
    """The axis along which an input of prefill has many of what an input of decode has one."""
    a, b = dims(many), dims(one)
    if len(a) != len(b) or holds_reals(many) != holds_reals(one):
        return None
    axes = [axis for axis in range(len(a)) if a[axis] != b[axis] or a[axis] == ANY]
    return axes[0] if len(axes) == 1 and b[axes[0]] in (1, ANY) and a[axes[0]] != 1 else None


def candidate_pairs(graph: Graph, ties: Sequence[Tie]) -> list[tuple[int, int]]:
    """Each (prefill, decode) whose shapes allow of a cache."""
    return [
        (prefill, decode)
        for prefill, decode in product(entry_points(graph), repeat=2)
        if prefill != decode
        and stream_of(graph, prefill, decode)
        and next(candidate_slots(graph, prefill, decode, ties), None)
    ]


def stream_of(graph: Graph, prefill: int, decode: int) -> tuple[int, int] | None:
    """The position of an input of prefill that counts the tokens, and the axis along which it does."""
    found = [
        (position, axis)
        for position, many in enumerate(graph.subgraphs[prefill].input_tensors)
        for one in graph.subgraphs[decode].input_tensors
        if (axis := token_axis(many, one)) is not None
    ]
    return min(
        found, key=lambda pair: holds_reals(graph.subgraphs[prefill].input_tensors[pair[0]]), default=None
    )


def candidate_slots(graph: Graph, prefill: int, decode: int, ties: Sequence[Tie]) -> Iterator[list[Slot]]:
    """The likeliest first. Ends that `ties` join stay together, and the others pair off in their order."""
    tie_of = {end: number for number, tie in enumerate(ties) for end in tie}
    sides = (
        ends_of(graph, prefill, "output"),
        ends_of(graph, decode, "input"),
        ends_of(graph, decode, "output"),
    )
    filled, past, new = ([end for end in side if holds_reals(end.tensor(graph))] for side in sides)

    def partners(end: End, others: list[End]) -> list[End]:
        tied = [other for other in others if end in tie_of and tie_of.get(other) == tie_of[end]]
        return tied or [other for other in others if other not in tie_of]

    def paired_off(inputs: list[End]) -> list[tuple[End, End, End]]:
        triples, used = [], set[End]()
        for end in inputs:
            free = ([other for other in partners(end, side) if other not in used] for side in (filled, new))
            for a, b in (pair for pair in product(*free) if _axes(graph, pair[0], end, pair[1])):
                triples.append((a, end, b))
                used |= {a, b}
                break
        return sorted(triples)

    # Keys and values take turns on one side, and may come one after the other on the other.
    cache = sorted(end for _, end, _ in paired_off(past))
    half = (len(cache) + 1) // 2
    in_turns = [end for first in range(half) for end in cache[first::half]]
    for triples in dict.fromkeys(
        tuple(paired_off(order)) for order in (cache, cache[::2] + cache[1::2], in_turns)
    ):
        axes = {dims(end.tensor(graph)): _axes(graph, a, end, b) for a, end, b in triples}
        leaves_a_token = 0 < len(triples) < len(graph.subgraphs[decode].inputs)
        for chosen in product(*axes.values()) if leaves_a_token else ():
            axis_of = dict(zip(axes, chosen, strict=True))
            yield [Slot(a, end, b, axis_of[dims(end.tensor(graph))]) for a, end, b in triples]


def _axes(graph: Graph, *ends: End) -> list[int]:
    """Those that may count the tokens, for a prefill output, a decode input and a decode output."""
    shapes = [dims(end.tensor(graph)) for end in ends]
    if len(set(map(len, shapes))) > 1:
        return []
    sizes = list(zip(*shapes, strict=True))
    differing = [axis for axis, each in enumerate(sizes) if len(set(each)) > 1 or ANY in each]
    if not differing:
        return sorted((axis for axis, each in enumerate(sizes) if each[0] > 1), key=lambda a: -sizes[a][0])
    filled, past, new = sizes[differing[0]]
    fits = len(differing) == 1 and 1 not in (filled, past) and new in (1, past, past + 1, ANY)
    return differing if fits else []
