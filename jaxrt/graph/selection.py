"""Select operators by name, glob, kind or position."""

import re
from fnmatch import fnmatchcase
from numbers import Integral
from typing import NamedTuple

from ..errors import DataError, quoted
from .names import Candidate, ambiguous, did_you_mean
from .records import Graph, Operator

Selector = str | int | range

_SPAN = re.compile(r"(?:op[ :] *)?([0-9]{1,9})(?: *([-\u2013]) *([0-9]{0,9}))?", re.IGNORECASE)
_KIND = re.compile(r"[A-Z][A-Z0-9_]+|CUSTOM:[^*?]+")
_FORMS = "Give a name, a glob such as '*attention*', a kind such as CONV_2D, or positions such as 10-20."


class Layer(NamedTuple):
    """An operator, with the names of its outputs and of the float constants that it reads."""

    subgraph: int
    position: int
    op: Operator
    names: tuple[str, ...]
    weights: tuple[str, ...]


def layers_of(graph: Graph) -> list[Layer]:
    layers = []
    for s, subgraph in enumerate(graph.subgraphs):
        for position, op in enumerate(subgraph.operators):
            inputs, outputs = (
                [subgraph.tensors[i] for i in side if i >= 0] for side in (op.inputs, op.outputs)
            )
            weights = tuple(t.name for t in inputs if t.raw is not None and t.type.is_float)
            layers.append(Layer(s, position, op, tuple(t.name for t in outputs), weights))
    return layers


def select(layers: list[Layer], entry: int, selector: Selector) -> list[Layer]:
    """At least one of `layers`. An exact name comes before every other reading of the text.

    Positions are those in subgraph `entry`; names and kinds count in every subgraph.
    """
    if isinstance(selector, range | Integral) and not isinstance(selector, bool):
        return _at(layers, entry, selector if isinstance(selector, range) else range(selector, selector + 1))
    if not isinstance(selector, str):
        raise DataError(f"cannot select layers by a {type(selector).__name__}. {_FORMS}")
    text = selector.strip()
    for name in (selector, text):
        if exact := [layer for layer in layers if name in layer.names]:
            return exact
    words = [word.strip() for word in text.split(",")]
    if all(_SPAN.fullmatch(word) or _KIND.fullmatch(word) for word in words):
        return list(dict.fromkeys(layer for word in words for layer in _by_word(layers, entry, word)))
    # TICO names outputs after functions, such as linear_12. Only the weights have their module's name.
    for names in ([layer.names for layer in layers], [layer.weights for layer in layers]):
        if found := _by_name(layers, names, text):
            return found
    known = [name for layer in layers for name in (*layer.names, *layer.weights, layer.op.label)]
    near = did_you_mean(re.sub(r"[*?]", "", text), known)
    raise DataError(f"no layer matches {quoted(selector)}{f'; {near}' if near else '.'} {_FORMS}")


def _by_word(layers: list[Layer], entry: int, word: str) -> list[Layer]:
    if span := _SPAN.fullmatch(word):
        first, last = int(span[1]), sum(layer.subgraph == entry for layer in layers) - 1
        last = int(span[3]) if span[3] else max(first, last) if span[2] else first
        if last < first:
            raise DataError(f"the positions {quoted(word)} run backwards; write {last}-{first}")
        return _at(layers, entry, range(first, last + 1))
    if found := [layer for layer in layers if word in (layer.op.kind, layer.op.label)]:
        return found
    kinds = ", ".join(sorted({layer.op.label for layer in layers}))
    raise DataError(f"no layer is of the kind {quoted(word)}. The model has {kinds}.")


def _at(layers: list[Layer], entry: int, positions: range) -> list[Layer]:
    own = [layer for layer in layers if layer.subgraph == entry]
    if not positions:
        raise DataError(f"{positions} selects no layer")
    for end in (positions[0], positions[-1]):
        if not 0 <= end < len(own):
            raise DataError(f"there is no operator {end}; the positions run from 0 to {len(own) - 1}")
    return [own[position] for position in positions]


def _by_name(layers: list[Layer], names: list[tuple[str, ...]], text: str) -> list[Layer]:
    """`text` is a glob, or a part of one layer's name. Brackets stand for themselves where they can."""

    def matching(glob: str) -> list[Layer]:
        return [
            layer for layer, own in zip(layers, names, strict=True) if any(fnmatchcase(n, glob) for n in own)
        ]

    literal = text.replace("[", "[[]")
    if "*" in text or "?" in text:
        return matching(literal) or matching(text)
    found = matching(f"*{literal}*") if text else []
    if len(found) > 1:
        candidates = [Candidate(layer.names[0], layer.position) for layer in found if layer.names]
        raise ambiguous(text, candidates, f"Give more of the name, or {quoted(f'*{text}*')} for them all")
    return found or (matching(text) if "[" in text else [])
