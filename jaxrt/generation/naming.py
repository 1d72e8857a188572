"""Find tied inputs and outputs: by their names, or as the user gives them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from ..errors import DataError, quoted
from ..graph import Graph, Tensor
from ..graph.ends import End, Side, Tie, ends_of, entry_points, key_of, merged
from ..graph.names import did_you_mean

GivenTies = str | Iterable[str] | Mapping[str, str]
_IN_TIME = {"past", "present", "prev", "previous", "next", "new", "old", "updated"}
_DIRECTION = {"in", "out", "input", "output", "inputs", "outputs"}
_WRAPPING = re.compile(r"^(.*::|serving_default_)|:[0-9]+$|(?<=past|sent)_key_values?")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+|[^\W_]+")
_POSITIONS = re.compile(r"([0-9]{1,9})(?: *[-\u2013] *([0-9]{1,9}))?")
_FORMS = "such as 'present.*=past.*' or, by position, '1-60=3-62'"


def named_ties(graph: Graph) -> list[Tie]:
    """Ends whose names differ only by words such as past and present, or in and out."""
    by_stem: dict[tuple[str, ...], list[End]] = defaultdict(list)
    for end in (*_real_ends(graph, "input"), *_real_ends(graph, "output")):
        for stem in filter(None, dict.fromkeys(map(_stem, end.names(graph)))):
            by_stem[stem].append(end)
    pairs = [
        (output, input)
        for ends in by_stem.values()
        for output in ends
        for input in ends
        if (output.side, input.side) == ("output", "input") and _can_feed(graph, output, input)
    ]
    # With no other input beside it, that is a filter's "audio_in" and "audio_out", and no state.
    return merged(
        (output, input)
        for output, input in pairs
        if output.subgraph != input.subgraph or len(graph.subgraphs[input.subgraph].inputs) > 1
    )


def _stem(name: str) -> tuple[str, ...]:
    """Nothing for a name that only counts, as input_1 does."""
    words = [word.lower() for word in _WORD.findall(_WRAPPING.sub("", name))]
    stem = tuple(word for word in words if word not in _IN_TIME | _DIRECTION)
    if any(not word.isdigit() for word in stem):
        return stem
    return ("past", *stem) if _IN_TIME.intersection(words) else ()


def _real_ends(graph: Graph, side: Side) -> list[End]:
    ends = (end for s in entry_points(graph) for end in ends_of(graph, s, side))
    return [end for end in ends if holds_reals(end.tensor(graph))]


def holds_reals(tensor: Tensor) -> bool:
    return tensor.type.is_float or tensor.is_quantized


def _can_feed(graph: Graph, output: End, input: End) -> bool:
    """A cache may differ in its length."""
    a, b = output.tensor(graph).shape, input.tensor(graph).shape
    return len(a) == len(b) and sum(m != n for m, n in zip(a, b, strict=True)) <= 1


def tie_texts(given: GivenTies) -> list[str]:
    """Each as OUTPUT=INPUT, or the one word none."""
    if isinstance(given, Mapping):
        return [f"{output}={input}" for output, input in given.items()]
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(text, str) for text in texts):
        raise DataError(f"`ties` takes texts of the form OUTPUT=INPUT, {_FORMS}, or {{OUTPUT: INPUT}}")
    return [text.strip() for text in texts]


def given_ties(graph: Graph, text: str) -> list[Tie]:
    """What the stars stand for must be the same on both sides. Positions pair off in order."""
    sides = [side.strip() for side in text.split("=")]
    if len(sides) != 2 or not all(sides):
        raise DataError(f"the tie {quoted(text)} should be OUTPUT=INPUT, {_FORMS}")
    outputs, inputs = _selected(graph, "output", sides[0]), _selected(graph, "input", sides[1])
    for side, own, others in (("output", outputs, inputs), ("input", inputs, outputs)):
        for label in (label for label in own if label not in others):
            raise DataError(
                f"the tie {quoted(text)} selects {len(outputs)} of the outputs and {len(inputs)} of the "
                f"inputs, and has no partner for the {side} {quoted(own[label][0].names(graph)[0])}. "
                "Each * must stand for the same text on both sides, and positions must be equally many."
            )
    ties = []
    for label, ends in outputs.items():
        pairs = [(a, b) for a in ends for b in inputs[label] if _can_feed(graph, a, b)]
        if not pairs:
            a, b = (end.tensor(graph).describe() for end in (ends[0], inputs[label][0]))
            raise DataError(
                f"the tie {quoted(text)} joins the output {a} to the input {b}, "
                "but their shapes may differ only along one axis"
            )
        ties += merged(pairs)
    return ties


def _selected(graph: Graph, side: Side, text: str) -> dict[tuple[str, ...], list[End]]:
    """The ends that `text` means in any subgraph, or after "KEY:" in one, by what pairs them off."""
    ends, found = _real_ends(graph, side), defaultdict[tuple[str, ...], list[End]](list)
    last = 0
    for end in ends:
        for own in dict.fromkeys([text, text.removeprefix(f"{key_of(graph, end.subgraph)}:").strip()]):
            if span := _POSITIONS.fullmatch(own):
                first, last = int(span[1]), int(span[2] or span[1])
                if first <= end.position <= last:
                    found[(str(end.position - first),) if span[2] else ()].append(end)
            elif labels := [stars for name in end.names(graph) if (stars := _starred(own, name)) is not None]:
                found[labels[0]].append(end)
    if not found:
        names = [name for end in ends for name in end.names(graph)]
        near = did_you_mean(text.replace("*", ""), names) or "`jaxrt info` lists them."
        raise DataError(f"no {side} of real numbers matches {quoted(text)}; {near} A tie is OUTPUT=INPUT.")
    if last > max(end.position for group in found.values() for end in group):
        raise DataError(f"{quoted(text)} goes too far: the model has no {side} {last} of real numbers")
    return found


def _starred(pattern: str, name: str) -> tuple[str, ...] | None:
    """What each star stands for, as little as will do. None if the name does not match."""
    first, *parts = pattern.split("*")
    if not parts or not name.startswith(first):
        return () if name == pattern else None
    rest, stars = name[len(first) :], []
    for part in parts[:-1]:
        if part not in rest:
            return None
        stars.append(rest[: rest.index(part)])
        rest = rest[rest.index(part) + len(part) :]
    return (*stars, rest.removesuffix(parts[-1])) if rest.endswith(parts[-1]) else None
