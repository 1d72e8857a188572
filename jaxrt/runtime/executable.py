"""All that a Model holds besides its weights. Models that differ only in weights share one."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ..graph import Graph, Subgraph
from ..graph.names import Place, unique_names
from .evaluator import Evaluator
from .frame import Arguments, Hook
from .params import learnable_places
from .passes import optimize
from .program import Program, Slot, lower


@dataclass(frozen=True)
class _Capture(Hook):
    subgraph: int

    def visit(self, place: Place, value: Any, extras: Any) -> tuple[Any, Any]:
        return value, value if place[0] == self.subgraph else None


class Executable:
    """Everything is worked out on first use, so a model that cannot run still loads and saves."""

    def __init__(self, graph: Graph, entry: int) -> None:
        self.graph, self.entry = graph, entry
        self.cache: dict[Any, Any] = {}  # compiled functions that other layers keep with the model

    @property
    def subgraph(self) -> Subgraph:
        return self.graph.subgraphs[self.entry]

    @cached_property
    def names(self) -> dict[Place, str]:
        return unique_names(self.graph)

    @cached_property
    def param_places(self) -> dict[str, Place]:
        return {self.names[place]: place for place in learnable_places(self.graph, self.entry)}

    def stored_params(self) -> dict[str, np.ndarray]:
        return {
            name: self.graph.subgraphs[s].tensors[index].data.astype(np.float32, copy=False)
            for name, (s, index) in self.param_places.items()
        }

    @cached_property
    def program(self) -> Program:
        """The plain program, with no rewrite for speed."""
        return lower(self.graph, self.entry, frozenset(self.param_places.values()))

    @cached_property
    def plain(self) -> Evaluator:
        return Evaluator(optimize(self.program, jax.default_backend()), Hook())

    @cached_property
    def capturing(self) -> Evaluator:
        return Evaluator(self.plain.program, _Capture(self.entry))

    def constants(self, params: Mapping[str, Any]) -> dict[Slot, Any]:
        return {**self.program.frozen, **{place: params[name] for name, place in self.param_places.items()}}

    def arguments(self, params: Mapping[str, Any]) -> Arguments:
        return Arguments(self.constants(params) | self._frozen_on_device)

    @cached_property
    def _frozen_on_device(self) -> dict[Slot, Any]:
        return on_device(dict(self.program.frozen))


def on_device(tree: Any) -> Any:
    """Concrete arrays even while a caller is tracing, so that they can be kept."""
    with jax.ensure_compile_time_eval():
        return jax.device_put(tree)
