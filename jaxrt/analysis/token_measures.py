"""Compare two language models' predictions: the KL divergence, and agreement on the next token."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..graph import Subgraph, Tensor
from .matching import holds_reals
from .metrics import ordinary
from .next_tokens import token_inputs

_LEFT_OUT = -1e12  # a logit with no share


class TokenMeasures(NamedTuple):
    """Sums over positions."""

    positions: Any
    divergence: Any
    agreeing: Any

    def means(self) -> dict[str, Any]:
        """As fields of `Output`."""
        if not self.positions:
            return {}
        return {
            "kl_divergence": max(0.0, float(self.divergence / self.positions)),
            "next_token_agreement": float(self.agreeing / self.positions),
        }


def holds_logits(output: Tensor, subgraph: Subgraph) -> bool:
    """It is [records, tokens, vocabulary] for an input of token ids [records, tokens], and no softmax."""
    inputs = subgraph.input_tensors
    is_shaped = len(output.shape) == 3 and output.shape[2] > 1
    is_softmax = output.defined_by is not None and subgraph.operators[output.defined_by].kind == "SOFTMAX"
    has_tokens = any(inputs[n].shape == output.shape[:2] for n in token_inputs(inputs))
    return is_shaped and has_tokens and holds_reals(output) and not is_softmax


def measure_tokens(first: Any, second: Any) -> TokenMeasures:
    """For one record's logits. Unusual values count as in `metrics.sums_of`."""
    a, b = (logits.astype(np.float32).reshape(-1, logits.shape[-1]) for logits in (first, second))
    a, b = (jnp.where(ordinary(a), x, _LEFT_OUT) for x in (a, jnp.where(ordinary(b), b, 0)))
    log_p, log_q = jax.nn.log_softmax(a), jax.nn.log_softmax(b)
    agreeing = lax.argmax(a, 1, np.int32) == lax.argmax(b, 1, np.int32)
    divergence = (jnp.exp(log_p) * (log_p - log_q)).sum()
    return TokenMeasures(jnp.float32(len(a)), divergence, agreeing.sum(dtype=np.float32))
