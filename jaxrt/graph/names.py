"""Give a graph's tensors unique names, and find the one that a user means."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from difflib import SequenceMatcher
from heapq import nlargest
from numbers import Integral
from typing import NamedTuple

from ..errors import DataError, quoted
from .records import Graph, Subgraph
from .tensor import Tensor

Place = tuple[int, int]
"""Where a tensor is: (subgraph, index)."""

_OPERATOR = re.compile(r"op[ :] *([0-9]{1,9})(?:\.([0-9]{1,9}))?", re.IGNORECASE)
_LISTED = 8


class Candidate(NamedTuple):
    """A tensor that may be asked for, with what is known of its position."""

    name: str
    op: int | None = None  # the position of the operator that writes it
    output: int | None = None  # which of that operator's outputs it is
    position: int | None = None  # its index among its subgraph's tensors


def unique_names(graph: Graph) -> dict[Place, str]:
    """A name that repeats gets `#index`; outside the first subgraph, `#subgraph.index`.

    Names in the first subgraph do not depend on what the others hold.
    """
    in_first = Counter(tensor.name for tensor in graph.tensors)
    in_all = Counter(tensor.name for subgraph in graph.subgraphs for tensor in subgraph.tensors)
    taken = set(in_all)
    names = {}
    for s, subgraph in enumerate(graph.subgraphs):
        for tensor in subgraph.tensors:
            name = tensor.name
            if (in_all if s else in_first)[name] > 1:
                while name in taken:
                    name += f"#{s}.{tensor.index}" if s else f"#{tensor.index}"
                taken.add(name)
            names[s, tensor.index] = name
    return names


def input_positions(graph: Graph, entry: int) -> dict[str, int]:
    """Each name that an input goes by: its tensor's, and those that signatures give it."""
    subgraph = graph.subgraphs[entry]
    positions = {tensor.name: position for position, tensor in enumerate(subgraph.input_tensors)}
    for signature in graph.signatures:
        if signature.subgraph == entry:
            positions |= {
                name: subgraph.inputs.index(i) for name, i in signature.inputs if i in subgraph.inputs
            }
    return positions


def candidate_of(tensor: Tensor, subgraph: Subgraph, name: str) -> Candidate:
    op = tensor.defined_by
    output = None if op is None else subgraph.operators[op].outputs.index(tensor.index)
    return Candidate(name, op, output, tensor.index)


def find_tensor(graph: Graph, entry: int, names: Mapping[Place, str], wanted: str | int) -> Tensor:
    """The tensor of subgraph `entry` that `find` takes `wanted` for. `names` are the graph's unique ones."""
    subgraph = graph.subgraphs[entry]
    tensors = subgraph.tensors
    candidates = [candidate_of(tensor, subgraph, names[entry, tensor.index]) for tensor in tensors]
    if isinstance(wanted, str):
        if exact := [c for c, t in zip(candidates, tensors, strict=True) if wanted in (c.name, t.name)]:
            if len(exact) > 1:
                raise ambiguous(wanted, exact)
            return tensors[candidates.index(exact[0])]
        if inner := [s for (s, _), name in names.items() if name == wanted]:
            raise DataError(
                f"tensor {quoted(wanted)} is in subgraph {inner[0]}, and the model runs subgraph {entry}. "
                f"`jaxrt.load(..., subgraph={inner[0]})` gives that one as a model of its own."
            )
        # A layer's weights are named after it, and do not make its name ambiguous.
        computed = tuple(t for t in tensors if t.raw is None and wanted in candidates[t.index].name)
        tensors = computed if computed and not _is_position(wanted) else tensors
    candidates = [candidates[tensor.index] for tensor in tensors]
    return tensors[find(wanted, candidates, "the model has no tensor", "`model.graph` lists them")]


def find(wanted: str | int, candidates: Sequence[Candidate], lacks: str, where_listed: str) -> int:
    """Which candidate is meant: by its name, else its index or "op 12", else a part of its name alone.

    `lacks` opens the error, as in "the model has no tensor", and `where_listed` ends it if no name is near.
    """
    if isinstance(wanted, bool) or not isinstance(wanted, str | Integral):
        raise DataError(f"expected a tensor's name or index, not {type(wanted).__name__}")
    text = str(wanted)
    found = [i for i, candidate in enumerate(candidates) if candidate.name == wanted]
    if not found and (_is_position(text) or not isinstance(wanted, str)):
        found = _at_position(text, candidates, lacks)
    found = found or [i for i, candidate in enumerate(candidates) if text and text in candidate.name]
    if not found:
        advice = did_you_mean(text, (candidate.name for candidate in candidates)) or f"{where_listed}."
        raise DataError(f"{lacks} {quoted(text)}; {advice}")
    if len(found) > 1:
        raise ambiguous(text, [candidates[i] for i in found])
    return found[0]


def ambiguous(
    text: str, found: Sequence[Candidate], advice: str = "Give more of the name, or the position"
) -> DataError:
    lines = [f"  {_describe(candidate)}" for candidate in found[:_LISTED]]
    lines += [f"  and {len(found) - _LISTED} more"] * (len(found) > _LISTED)
    return DataError("\n".join([f"several tensors match {quoted(text)}. {advice}:", *lines]))


def did_you_mean(text: str, names: Iterable[str]) -> str:
    """A question that offers the names most like `text`, or nothing if none is."""
    text = text[:300].lower()

    def likeness(name: str) -> float:
        """Mostly the share of `text` that a name holds, so that a misspelt part finds a long name too."""
        matcher = SequenceMatcher(None, name[:300].lower(), text, autojunk=False)
        held = sum(block.size for block in matcher.get_matching_blocks() if block.size > 1)
        return max(held / max(len(text), 1) - 0.15, matcher.ratio()) + matcher.ratio() / 100

    # Matching is slow, so only the names that share the most pairs of letters are tried.
    pairs = {text[i : i + 2] for i in range(len(text) - 1)}
    likely = nlargest(
        50, dict.fromkeys(names), lambda name: (sum(map(name.lower().__contains__, pairs)), -len(name))
    )
    near = [name for name in nlargest(3, likely, likeness) if likeness(name) >= 0.6]
    return f"did you mean {', '.join(map(quoted, near))}?" if near else ""


def _is_position(text: str) -> bool:
    return bool(re.fullmatch("[0-9]+", text) or _OPERATOR.fullmatch(text))


def _at_position(text: str, candidates: Sequence[Candidate], lacks: str) -> list[int]:
    if match := _OPERATOR.fullmatch(text):
        op, output = int(match[1]), match[2] and int(match[2])
        if found := [i for i, c in enumerate(candidates) if c.op == op and output in (None, c.output)]:
            return found
        raise DataError(f"{lacks} from {text}{_span('operators', [c.op for c in candidates])}")
    if found := [i for i, c in enumerate(candidates) if c.position is not None and str(c.position) == text]:
        return found
    advice = _span("indexes", [c.position for c in candidates]) or (
        f". Only a model has tensor indexes; give a part of the name, or 'op {text}' for an operator"
    )
    raise DataError(f"{lacks} with index {text}{advice}")


def _span(what: str, positions: list[int | None]) -> str:
    known = [position for position in positions if position is not None]
    return f"; the {what} run from {min(known)} to {max(known)}" if known else ""


def _describe(candidate: Candidate) -> str:
    name, op, output, position = candidate
    places = [] if op is None else [f"op {op}" + f".{output}" * bool(output)]
    places += [] if position is None else [f"index {position}"]
    return quoted(name) + f" ({', '.join(places)})" * bool(places)
