"""Find how prefill and decode fit together: the convention by which decode repeats what prefill computed."""

from collections.abc import Iterator, Sequence
from itertools import islice, product

import numpy as np

from ..errors import JaxrtError, ModelError, quoted
from ..graph import Graph
from ..graph.ends import End, Tie, ends_of, key_of
from ..runtime.model import Model, executable_of
from .roles import TOKEN, decode_roles, token_input
from .slots import Slot, candidate_slots, dims, stream_of
from .stepping import Arrays, Convention, at_position, real, run, run_on_real

# Relative errors: what ends the search, and what is accepted of a float model and of one that rounds.
_EXACT, _FLOAT_TOLERANCE, _INTEGER_TOLERANCE = 1e-4, 2e-3, 0.2
_MOST_GUESSES = 1024
_PROBED = (5, 2)  # positions; early ones, where a padded record still has text


def find_convention(prefill: Model, decode: Model, ties: Sequence[Tie], record: Arrays) -> Convention:
    """`record` holds real values for prefill. The two models are subgraphs of one graph."""
    graph, filled = prefill.graph, run_on_real(prefill, record)
    indices = executable_of(prefill).entry, executable_of(decode).entry
    best, least = None, np.inf
    for guess in islice(_guesses(graph, *indices, ties, record), _MOST_GUESSES):
        if (error := _error(guess, decode, record, filled, least)) < least:
            best, least = guess, error
        if least < _EXACT:
            break
    rounds = any(tensor.is_quantized for s in indices for tensor in graph.subgraphs[s].tensors)
    if best is None or least > (_INTEGER_TOLERANCE if rounds else _FLOAT_TOLERANCE):
        raise ModelError(_no_fit(graph, *indices, best, least))
    return best


def _guesses(
    graph: Graph, prefill: int, decode: int, ties: Sequence[Tie], record: Arrays
) -> Iterator[Convention]:
    stream = stream_of(graph, prefill, decode)
    assert stream is not None
    given = graph.subgraphs[prefill].input_tensors
    tokens, token = token_input(graph, prefill), token_input(graph, decode)
    for slots in candidate_slots(graph, prefill, decode, ties):
        cache = {slot.past.position for slot in slots}
        held = {dims(slot.past.tensor(graph))[slot.axis] for slot in slots}
        choices = {
            position: [TOKEN]
            if position == token and tokens is not None
            else decode_roles(tensor, given, record, held)
            for position, tensor in enumerate(graph.subgraphs[decode].input_tensors)
            if position not in cache
        }
        for roles in product(*choices.values()):
            yield Convention(prefill, decode, stream, tokens, slots, dict(zip(choices, roles, strict=True)))


def _error(guess: Convention, decode: Model, record: Arrays, filled: Arrays, to_beat: float) -> float:
    """The largest relative error of any output of decode, at the positions that are tried."""
    graph, length, worst = decode.graph, guess.length(record), 0.0
    last = int(min(length, guess.limit(graph))) - 1
    positions = [min(position, last) for position in _PROBED]
    results = [end for end in ends_of(graph, guess.prefill, "output") if not _is_cache(end, guess.slots)]
    if any(length not in filled[end.position].shape for end in results):
        positions.append(last)  # prefill may give logits only for its last token
    for position in dict.fromkeys(positions):
        try:
            worst = max([worst, *_errors_at(guess, decode, record, filled, results, position)])
        except (JaxrtError, ValueError, IndexError):  # a wrong guess gives wrong shapes, or indices too large
            return np.inf
        if worst >= to_beat:
            break
    return worst if last > 0 else np.inf


def _errors_at(
    guess: Convention, decode: Model, record: Arrays, filled: Arrays, results: list[End], position: int
) -> Iterator[float]:
    graph = decode.graph
    cache = guess.cache_before(graph, dict(enumerate(filled)), position)
    outputs = run(decode, guess.decode_inputs(graph, cache, guess.step_in(record, position)))
    for slot, entry in zip(guess.slots, guess.new_entries(cache, outputs, position), strict=True):
        expected = np.take(filled[slot.filled.position], [position], slot.axis)
        yield _relative(real(entry, slot.new.tensor(graph)), real(expected, slot.filled.tensor(graph)))
    own = [end for end in ends_of(graph, guess.decode, "output") if not _is_cache(end, guess.slots)]
    for a, b in zip(results, own, strict=False):
        found = outputs[b.position]
        if (part := at_position(filled[a.position], found, position, guess.length(record))) is not None:
            yield _relative(real(found, b.tensor(graph)), real(part, a.tensor(graph)))


def _is_cache(end: End, slots: Sequence[Slot]) -> bool:
    return any(end in slot for slot in slots)


def _relative(found: np.ndarray, expected: np.ndarray) -> float:
    a, b = found.astype(np.float64), expected.astype(np.float64)
    error = np.linalg.norm(a - b) / (np.linalg.norm(b) or 1)
    return float(error) if np.isfinite(error) else np.inf


def _no_fit(graph: Graph, prefill: int, decode: int, best: Convention | None, error: float) -> str:
    inputs = graph.subgraphs[decode].input_tensors
    if best is None:
        shapes = {dims(tensor): tensor.describe() for tensor in reversed(inputs)}
        closest = f"No known convention fits inputs such as {', '.join(reversed(shapes.values()))}"
    else:
        roles = "".join(f", {quoted(inputs[p].name)} as the {role.name}" for p, role in best.roles.items())
        closest = f"The best guess is off by {error:.1%}: {len(best.slots)} tensors as the cache{roles}"
    return (
        f"{quoted(key_of(graph, prefill))} and {quoted(key_of(graph, decode))} look like prefill and decode, "
        f"but given the first one's cache, the second does not repeat its results. {closest}. Check that "
        "both come from one network, and that the text starts at position 0; --tie (ties=) says which output "
        "feeds which input."
    )
