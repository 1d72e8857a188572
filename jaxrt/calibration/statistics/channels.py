"""The extremes of each channel, with the records that they come from."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...graph import Graph
from ...graph.names import Place
from ...ranges.channels import Channels
from .extremes import INF, is_kept
from .statistic import Statistic


@dataclass(frozen=True)
class ChannelExtremes(Statistic):
    """A note is [2, channels]: the minima, and the negated maxima."""

    name: str = "channel_extremes"

    def record_bytes(self, graph: Graph) -> int:
        return 0  # little beside the tensors themselves

    def observe(self, values: Any, *_: Any) -> Any:
        values = jnp.atleast_1d(values)
        kept, axes = is_kept(values), tuple(range(values.ndim - 1))
        return jnp.stack([jnp.where(kept, side, INF).min(axes, initial=INF) for side in (values, -values)])

    def treatment(self, place: Place) -> None:
        return None

    def combine(self, first: Any, second: Any) -> Any:
        return jnp.minimum(first, second) if first.shape == second.shape else first[:, :0]

    def blank(self, like: Any) -> Any:
        return np.full(like.shape, INF)

    def summarize(self, note: Any, records: np.ndarray) -> Channels:
        return Channels.of(note[:, 0], -note[:, 1], records[:, None], records[:, None])
