"""Let a language model write: greedily, token by token, with its cache or without."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count as counting
from numbers import Integral
from typing import Any

import jax
import numpy as np

from ..backends.devices import find_devices
from ..errors import DataError, ModelError, UnsupportedError, quoted
from ..generation.discovery import find_convention
from ..generation.naming import GivenTies, holds_reals
from ..generation.prompts import Prompter, find_prompter
from ..generation.roles import TOKEN, Step
from ..generation.slots import ANY, dims
from ..generation.stepping import Convention, run, run_on_real
from ..graph import Graph
from ..graph.ends import End, ends_of, key_of
from ..quantization.ties import is_kept
from ..runtime.model import Model, cache_of, executable_of
from .quantize_ties import find_links
from .several_models import Models, as_one_model


def generate(
    model: Models,
    prompt: Sequence[int] | np.ndarray,
    count: int,
    *,
    stop: int | Iterable[int] = (),
    cache: bool = True,
    ties: GivenTies | None = None,
    device: str | None = None,
) -> list[int]:
    """The `count` tokens that follow the token ids of `prompt`, each the likeliest. A `stop` token ends it.

    `model` is float or integer. If it has a prefill and a decode signature, or is a list of two such models,
    the cache goes from step to step as the model stores it. With one graph alone, or with `cache=False`,
    all tokens run again for each new one. `ties` are as in `quantize`, and seldom needed.

        tokens = jaxrt.generate(["prefill.circle", "decode.circle"], tokenizer.encode("Once"), 32)
    """
    whole, tokens = as_one_model(model), _token_ids(prompt, "the prompt")
    stops = _token_ids([stop] if isinstance(stop, Integral) else stop, "`stop`")
    if not tokens:
        raise DataError("the prompt is empty; give at least one token")
    if not isinstance(count, Integral) or isinstance(count, bool) or count < 0:
        raise DataError(f"the count of tokens must be a whole number, 0 or more, not {count!r}")
    graph, entry = whole.graph, executable_of(whole).entry
    links = find_links(graph, entry, ties)

    def subgraph(index: int) -> Model:
        """Kept, so that the next call need not compile it."""
        return (
            whole
            if index == entry
            else cache_of(whole).setdefault((Model, index), Model(graph, subgraph=index))
        )

    with jax.default_device(find_devices(device)[0]):
        prefill = subgraph(links.pair[0] if links.pair else entry)
        prompter = find_prompter(prefill)
        if wrong := [token for token in tokens if not 0 <= token < prompter.vocabulary]:
            raise DataError(f"the prompt has the token {wrong[0]}, outside the model's {prompter.vocabulary}")
        if cache and links.pair:
            decode = subgraph(links.pair[1])
            _refuse_untied(graph, links.ties)
            convention = find_convention(prefill, decode, links.ties, prompter.record(prompter.probe()))
            _refuse_untied(graph, convention.ties)
            room = convention.limit(graph)
            choices = _with_cache(prefill, decode, convention, prompter, tokens)
        else:
            room = np.inf if prompter.length == ANY else prompter.length
            choices = _without_cache(prefill, prompter, tokens)
        if len(tokens) + count - 1 > room:
            raise DataError(
                f"the model has room for {room} tokens, so after a prompt of {len(tokens)} it can write "
                f"{max(0, room + 1 - len(tokens))}, not {count}"
            )
        written: list[int] = []
        while len(written) < count and not set(written[-1:]).intersection(stops):
            written.append(next(choices))
        return written


def _token_ids(values: Any, what: str) -> list[int]:
    try:
        ids = np.array(values if hasattr(values, "__array__") else list(values))
    except (TypeError, ValueError):
        ids = np.array(None)
    if isinstance(values, str | bytes) or (ids.size and ids.dtype.kind not in "iu") or ids.squeeze().ndim > 1:
        raise DataError(f"{what} should be one sequence of token ids, which are whole numbers")
    return ids.ravel().tolist()


def _refuse_untied(graph: Graph, ties: Iterable[tuple[End, ...]]) -> None:
    for tie in (tie for tie in ties if not is_kept(graph, tie)):
        raise ModelError(
            f"the cache {quoted(tie[0].names(graph)[0])} does not have one type, scale and zero point "
            "wherever it goes, so its integers cannot be fed back. Quantize prefill and decode together."
        )


def _logits_of(graph: Graph, subgraph: int, vocabulary: int) -> End | None:
    """The output with a score for each token. A table of embeddings may have a few rows to spare."""
    ends = [end for end in ends_of(graph, subgraph, "output") if holds_reals(end.tensor(graph))]
    widths = {end: (dims(end.tensor(graph)) or (1,))[-1] for end in ends}
    near = [end for end in ends if 0.9 * vocabulary <= widths[end] <= 1.1 * vocabulary]
    return min(near, key=lambda end: len(end.tensor(graph).shape), default=None)


def _required_logits(graph: Graph, subgraph: int, vocabulary: int) -> End:
    if (logits := _logits_of(graph, subgraph, vocabulary)) is None:
        raise UnsupportedError(
            f"generating needs logits, but no output of {quoted(key_of(graph, subgraph))} has a score for "
            f"each of the {vocabulary} tokens"
        )
    return logits


def _rows(logits: np.ndarray) -> np.ndarray:
    return logits.reshape(-1, logits.shape[-1])


def _without_cache(model: Model, prompter: Prompter, prompt: list[int]) -> Iterator[int]:
    tokens, logits = (
        list(prompt),
        _required_logits(model.graph, executable_of(model).entry, prompter.vocabulary),
    )
    while True:
        rows = _rows(run_on_real(model, prompter.record(tokens))[logits.position])
        if prompter.length not in (ANY, len(rows)):
            raise UnsupportedError(
                f"without a cache, generating needs logits for each of the {prompter.length} tokens, but the "
                f"output is {logits.tensor(model.graph).describe()}"
            )
        tokens.append(int(rows[min(len(tokens), len(rows)) - 1].argmax()))
        yield tokens[-1]


def _with_cache(
    prefill: Model, decode: Model, convention: Convention, prompter: Prompter, prompt: list[int]
) -> Iterator[int]:
    """Decode takes the part of the prompt for which prefill has no room, or gives no logits."""
    graph, tokens = prefill.graph, list(prompt)
    logits = _required_logits(graph, convention.decode, prompter.vocabulary)
    if TOKEN not in convention.roles.values():
        raise UnsupportedError(
            f"generating needs token ids, which {quoted(key_of(graph, logits.subgraph))} does not take"
        )
    start = len(tokens) if prompter.length == ANY else min(len(tokens), prompter.length)
    record = prompter.record(tokens[:start])
    filled, first = run_on_real(prefill, record), _logits_of(graph, convention.prefill, prompter.vocabulary)
    if (
        first
        and start == len(tokens)
        and len(rows := _rows(filled[first.position])) == convention.length(record)
    ):
        tokens.append(int(rows[start - 1].argmax()))
        yield tokens[-1]
    start = min(start, len(tokens) - 1)
    cache = convention.cache_before(graph, dict(enumerate(filled)), start)
    for position in counting(start):
        outputs = run(
            decode, convention.decode_inputs(graph, cache, Step(position, tokens[position], record))
        )
        cache = convention.cache_after(graph, cache, outputs, position)
        if position == len(tokens) - 1:
            tokens.append(int(_rows(outputs[logits.position])[-1].argmax()))
            yield tokens[-1]
