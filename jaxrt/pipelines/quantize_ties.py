"""Before quantizing: find the tied inputs and outputs, and make decode's records from prefill's."""

import sys
from dataclasses import dataclass, replace
from itertools import islice

import jax
import numpy as np

from ..backends.devices import find_devices
from ..errors import DataError, ModelError, quoted, warn
from ..generation.discovery import find_convention
from ..generation.feeding import Feed, affordable_records, make_feed
from ..generation.naming import GivenTies, given_ties, named_ties, tie_texts
from ..generation.slots import candidate_pairs, dims
from ..generation.untied import untied_pairs
from ..graph import Graph
from ..graph.ends import End, Tie, ends_of, key_of, merged
from ..runtime.model import Model, executable_of
from .quantize_plainly import Calibration


@dataclass(frozen=True)
class Links:
    """What names and shapes say, before anything has run. `pair` is a likely (prefill, decode)."""

    ties: tuple[Tie, ...] = ()
    pair: tuple[int, int] | None = None
    is_declined: bool = False  # the user wants no ties


def find_links(graph: Graph, entry: int, given: GivenTies | None) -> Links:
    texts = [] if given is None else tie_texts(given)
    if "none" in map(str.lower, texts):
        if len(texts) > 1:
            raise DataError("the tie 'none' asks for no ties at all, so it cannot go with others")
        return Links(is_declined=True)
    stated = merged(tie for text in texts for tie in given_ties(graph, text))
    # Names do not join what the user has tied apart.
    named = [tie for tie in named_ties(graph) if sum(not set(tie).isdisjoint(own) for own in stated) < 2]
    ties = tuple(merged([*stated, *named]))
    pairs = sorted(candidate_pairs(graph, ties), key=lambda pair: pair[0] != entry)
    return Links(ties, pairs[0] if pairs else None)


def with_feed(
    model: Model, links: Links, calibration: Calibration, must_fit: bool
) -> tuple[tuple[Tie, ...], Calibration]:
    """The ties, with those that running the model has shown, and a calibration that covers decode too."""
    graph, ties, feed = model.graph, links.ties, None
    if links.pair and links.pair[0] == executable_of(model).entry and calibration.has_records:
        try:
            feed = _feed(model, Model(graph, subgraph=links.pair[1]), links, calibration)
        except ModelError as error:
            if must_fit or any(end.subgraph == links.pair[1] for tie in ties for end in tie):
                raise
            warn(f"{error} Nothing is tied; --tie none silences this.")
            return ties, calibration
    if feed:
        ties = _with_empty_caches(graph, merged([*ties, *feed.convention.ties]), feed)
    if calibration.progress and ties:
        print(_summary(graph, ties, feed), file=sys.stderr)
    for output, input in () if links.is_declined else islice(untied_pairs(graph, ties), 1):
        warn(
            f"the output {_label(graph, output)} and the input {_label(graph, input)} look like a cache or a "
            "state, but are not tied, so their integers will mean different numbers. If one is fed to the "
            "other, add --tie OUTPUT=INPUT (ties=); if not, --tie none silences this."
        )
    return ties, replace(calibration, feed=feed)


def warn_of_ties(graph: Graph) -> None:
    """For a command that ties nothing."""
    for ends in [*named_ties(graph), *islice(untied_pairs(graph, ()), 1)][:1]:
        output, input = (next(end for end in ends if end.side == side) for side in ("output", "input"))
        warn(
            f"the output {_label(graph, output)} and the input {_label(graph, input)} look like a cache or a "
            "state, but get scales of their own here. To tie them, give the configuration to `quantize`."
        )


def _feed(prefill: Model, decode: Model, links: Links, calibration: Calibration) -> Feed | None:
    """None if no record is free of NaN."""
    records, wanted = calibration.data, affordable_records(decode.graph)
    stride = max(1, (records.count or 0) // wanted)
    spread = islice(enumerate(records, records.start), 0, None, stride)
    sound = ((n, record) for n, record in spread if not any(np.isnan(x).any() for x in record))
    chosen = {number: [x.copy() for x in record] for number, record in islice(sound, wanted)}
    if not chosen:
        return None
    with jax.default_device(find_devices(calibration.running["device"])[0]):
        convention = find_convention(prefill, decode, links.ties, next(iter(chosen.values())))
        return make_feed(convention, prefill, decode, chosen)


def _with_empty_caches(graph: Graph, ties: list[Tie], feed: Feed) -> tuple[Tie, ...]:
    """A prefill may take the cache too, to fill it. With no names to go by, that comes in the same order."""
    tied, filled = {end for tie in ties for end in tie}, sorted(slot.filled for slot in feed.convention.slots)
    shapes = {dims(end.tensor(graph)) for end in filled}
    inputs = [
        end
        for end in ends_of(graph, feed.convention.prefill, "input")
        if end not in tied and end.tensor(graph).type.is_float and dims(end.tensor(graph)) in shapes
    ]
    return tuple(merged([*ties, *(zip(filled, inputs, strict=True) if len(inputs) == len(filled) else ())]))


def _summary(graph: Graph, ties: tuple[Tie, ...], feed: Feed | None) -> str:
    output, input = (next(end for end in ties[0] if end.side == side) for side in ("output", "input"))
    more = f", and {len(ties) - 1} more" * (len(ties) > 1)
    line = f"tied the output {_label(graph, output)} to the input {_label(graph, input)}{more}"
    if feed is None:
        return line
    decode = feed.convention.decode
    roles = ", ".join(
        f"{quoted(End(decode, 'input', position).names(graph)[0])} is the {role.name}"
        for position, role in feed.convention.roles.items()
    )
    return f"{line}\ncalibrating {quoted(key_of(graph, decode))} on {len(feed.numbers)} steps, where {roles}"


def _label(graph: Graph, end: End) -> str:
    key = f"{key_of(graph, end.subgraph)}:" * (len(graph.subgraphs) > 1)
    return quoted(key + end.names(graph)[0])
