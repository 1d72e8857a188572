"""The token that a language model should predict at each position of its input."""

import re
from collections.abc import Sequence

import numpy as np

from ..errors import DataError, quoted
from ..graph import Tensor
from ..ops.quantized.via_float import is_real

_MASK = re.compile("(?i)mask")
_NO_TOKENS = re.compile("(?i)mask|(?<![a-z])pos(ition)?s?(?![a-z])|type|segment")
IGNORED = -1


def token_inputs(tensors: Sequence[Tensor]) -> list[int]:
    """The positions of the inputs that may hold token ids."""
    integers = [n for n, tensor in enumerate(tensors) if tensor.type.is_integer and not is_real(tensor)]
    return [n for n in integers if not _NO_TOKENS.search(tensors[n].name)]


def next_tokens(tensors: Sequence[Tensor], inputs: Sequence[np.ndarray]) -> np.ndarray:
    """Labels from the stacked inputs alone. Padding, as an attention mask marks it, does not count."""
    if len(found := token_inputs(tensors)) != 1:
        names = ", ".join(quoted(tensors[n].name) for n in found)
        raise DataError(
            f"without labels, the next token is read from the model's input of token ids, but "
            f"{f'that could be any of {names}' if found else 'it has none'}. Give the labels."
        )
    tokens = inputs[found[0]].astype(np.int64)
    is_token = np.ones(tokens.shape, bool)
    for tensor, mask in zip(tensors, inputs, strict=True):
        if _MASK.search(tensor.name) and mask.shape == tokens.shape:
            # A float mask may be additive: 0 for a token, and a large negative number for padding.
            is_token &= mask == mask.max(axis=-1, keepdims=True) if mask.dtype.kind == "f" else mask != 0
    return np.where(is_token, _shifted(np.where(is_token, tokens, IGNORED)), IGNORED)


def as_next_tokens(labels: np.ndarray, tensors: Sequence[Tensor], inputs: Sequence[np.ndarray]) -> np.ndarray:
    """A user's labels, [records, tokens], with each at the position that predicts it.

    Hugging Face's labels are the input itself, and the model shifts them; others come shifted.
    """
    for shaped in (inputs[n] for n in token_inputs(tensors)):
        tokens = shaped.reshape(len(labels), -1)
        if labels.shape == tokens.shape and labels.shape[1] > 1:
            is_input = ((labels == tokens) | (labels < 0)).all(axis=1, keepdims=True)
            if is_input.any():
                return np.where(
                    is_input, _shifted(labels.reshape(shaped.shape)).reshape(labels.shape), labels
                )
        elif labels.shape[1] == tokens.shape[1] - 1 > 1:
            return np.pad(labels, ((0, 0), (0, 1)), constant_values=IGNORED)
    return labels


def _shifted(tokens: np.ndarray) -> np.ndarray:
    return np.concatenate([tokens[..., 1:], np.full_like(tokens[..., :1], IGNORED)], axis=-1)
