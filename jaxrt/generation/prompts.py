"""Make prefill's inputs from token ids alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from ..errors import ModelError, UnsupportedError
from ..graph import Tensor
from ..graph.ends import ends_of
from ..runtime.model import Model, executable_of
from .naming import holds_reals
from .roles import MASK_CODES, mask_codes, table_sizes, token_input
from .slots import ANY, dims
from .stepping import Arrays, real, run_on_real

Filler = Callable[[int], np.ndarray]
"""An input's real values for so many tokens."""
_PROBE_LENGTH = 8
_CAUSAL_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Prompter:
    """`length` is how many tokens the model takes, or ANY. `fillers` has None for their input."""

    inputs: Sequence[Tensor]
    fillers: Sequence[Filler | None]
    length: int
    vocabulary: int

    def record(self, tokens: Sequence[int]) -> Arrays:
        """Padding comes last, where no token of a causal model sees it."""
        length = len(tokens) if self.length == ANY else self.length
        ids = np.pad(np.array(tokens, np.int64), (0, length - len(tokens)))
        shapes = ([length if size == ANY else size for size in dims(tensor)] for tensor in self.inputs)
        return [
            np.broadcast_to(filler(length), shape) if filler else ids.reshape(shape)
            for filler, shape in zip(self.fillers, shapes, strict=True)
        ]

    def probe(self) -> list[int]:
        length = _PROBE_LENGTH if self.length == ANY else self.length
        return np.random.default_rng(0).integers(self.vocabulary, size=length).tolist()


def find_prompter(model: Model) -> Prompter:
    """Of the ways to fill the other inputs, the one in which a token sees those before it, and no others."""
    graph, entry = model.graph, executable_of(model).entry
    tokens = token_input(graph, entry)
    if tokens is None or sum(size != 1 for size in dims(model.inputs[tokens])) != 1:
        found = ", ".join(tensor.describe() for tensor in model.inputs[:3]) or "none"
        raise UnsupportedError(
            "generating needs a model that takes one sequence of token ids and looks them up, but its inputs "
            f"are {found}{' and more' * (len(model.inputs) > 3)}. "
            "Give a decode graph together with its prefill."
        )
    (length,) = (size for size in dims(model.inputs[tokens]) if size != 1)
    tables = table_sizes(graph.subgraphs[entry])
    choices: list[Sequence[Filler | None]] = [
        [None] if end.position == tokens else _fillers(model, end.position, length, end.names(graph), tables)
        for end in ends_of(graph, entry, "input")
    ]
    guesses = [Prompter(model.inputs, fillers, length, tables[tokens][1]) for fillers in product(*choices)]
    for guess in guesses:
        if len(guesses) == 1 or _is_causal(model, guess):
            return guess
    raise ModelError("with none of the known masks does each token see just the tokens before it")


def _fillers(
    model: Model, position: int, length: int, names: list[str], tables: dict[int, tuple[int, int]]
) -> list[Filler]:
    tensor, name = model.inputs[position], " ".join(names).lower()
    *others, width = shape = dims(tensor) or (1,)
    is_row = width == length and all(size == 1 for size in others)
    if holds_reals(tensor) and "mask" not in name and any(dims(output) == shape for output in model.outputs):
        return [lambda _: np.zeros(())]  # the cache, still empty
    if others and others[-1] == length and (width >= length or width == ANY):
        # An additive mask may look causal to a model that wants ones, but not the other way round.
        codes = sorted(mask_codes(tensor), key=lambda code: code == "additive")
        return [partial(_causal_mask, code, width) for code in codes]
    if is_row and "mask" in name:
        return [np.ones]
    if is_row and ("pos" in name or (position in tables and "type" not in name)):
        return [np.arange]
    if tensor.size == 1 and "pos" in name:
        return [lambda _: np.zeros(())]
    raise UnsupportedError(
        f"cannot tell what the input {tensor.describe()} holds. Beside the token ids, jaxrt can fill an "
        "empty cache, a causal mask, and inputs with 'mask' or 'pos' in their names."
    )


def _causal_mask(code: str, width: int, length: int) -> np.ndarray:
    return np.where(np.tri(length, length if width == ANY else width, dtype=bool), *MASK_CODES[code])


def _is_causal(model: Model, prompter: Prompter) -> bool:
    """Change the second token: results must stay for the first one, and change for the third."""
    tokens = prompter.probe()
    other = [tokens[0], (tokens[1] + 1) % prompter.vocabulary, *tokens[2:]]
    before, after = (run_on_real(model, prompter.record(each)) for each in (tokens, other))
    is_seen = False
    for tensor, a, b in zip(model.outputs, before, after, strict=True):
        a, b = real(a, tensor), real(b, tensor)
        changed = ~(abs(a - b) <= _CAUSAL_TOLERANCE * abs(a).max(initial=0))
        # The axis of the tokens is the one along which the change starts at the second place.
        places = [np.unique(indices) for indices in np.nonzero(changed)]
        starts = [found for found in places if len(found) and found[0] == 1]
        if changed.any() and not starts and len(tokens) in a.shape:
            return False
        is_seen |= any(len(found) > 1 for found in starts)
    return is_seen
