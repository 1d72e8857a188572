"""A Model's graph, programs and compiled functions. Models that differ only in weights share them."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import numpy as np

from ..graph import Graph, Subgraph, Tensor, Usage
from ..graph.edit.cutting import cut_graph
from ..graph.names import Place, find_tensor, unique_names
from ..ops.core.registry import KERNELS, Kernel
from .calling import Caller
from .evaluator import Evaluator
from .frame import Arguments, Hook
from .lazy import lazy
from .params.learnable import learnable_places
from .passes.speed import optimize
from .patching import with_pauses
from .program import Program, Slot, lower
from .staging import Staged
from .structure import pack_structure, structure_digest, unpack_structure

Kept = TypeVar("Kept")


@dataclass(frozen=True)
class _Capture(Hook):
    subgraph: int

    def visit(self, place: Place, value: Any, extras: Any) -> tuple[Any, Any]:
        return value, value if place[0] == self.subgraph else None


class Executable:
    """Everything is worked out on first use, so a model that cannot run still loads and saves.

    `learnable` names the weights, for a model that is derived from another and takes over its params.
    """

    def __init__(
        self, graph: Graph, entry: int, loop_bound: int | None = None, learnable: Iterable[str] | None = None
    ) -> None:
        self.graph, self.entry, self.loop_bound = graph, entry, loop_bound
        self._learnable = None if learnable is None else frozenset(learnable)
        self._source: Callable[[], Executable | None] = lambda: None  # what this was derived from
        self._lowered_with: list[list[Kernel | None]] = []
        self.cache: dict[Any, Any] = {}  # compiled functions that other layers keep with the model

    @property
    def subgraph(self) -> Subgraph:
        return self.graph.subgraphs[self.entry]

    @lazy
    def names(self) -> dict[Place, str]:
        return unique_names(self.graph)

    @lazy
    def param_places(self) -> dict[str, Place]:
        if self._learnable is None:
            return {self.names[place]: place for place in learnable_places(self.graph, self.entry)}
        named = ((name, s, i) for (s, i), name in self.names.items() if name in self._learnable)
        return {name: (s, i) for name, s, i in named if self.graph.subgraphs[s].tensors[i].raw is not None}

    @lazy
    def param_shapes(self) -> dict[str, tuple[int, ...]]:
        return {n: self.graph.subgraphs[s].tensors[i].shape for n, (s, i) in self.param_places.items()}

    @lazy
    def is_wholly_quantized(self) -> bool:
        """It has weights, but none that is a parameter."""
        tensors = [t for s in self.graph.reachable(self.entry) for t in self.graph.subgraphs[s].tensors]
        return not self.param_places and any(t.is_quantized and t.usage is Usage.CONSTANT for t in tensors)

    def stored_params(self) -> dict[str, np.ndarray]:
        return {
            name: self.graph.subgraphs[s].tensors[index].data.astype(np.float32, copy=False)
            for name, (s, index) in self.param_places.items()
        }

    @lazy
    def program(self) -> Program:
        """The graph as written, with no rewrite for speed."""
        program = lower(self.graph, self.entry, frozenset(self.param_places.values()))
        self._note_kernels()
        return replace(program, loop_bound=self.loop_bound)

    @lazy
    def optimized(self) -> Caller:
        return Caller(self.program)

    @lazy
    def capturing(self) -> Evaluator:
        return Evaluator(self.optimized.general.program, _Capture(self.entry))

    def pausing(self, slots: frozenset[Slot]) -> Staged:
        def make() -> Staged:
            # Every reader must see the new value, so no pass may go around a tensor.
            return Staged(with_pauses(optimize(self.program, jax.default_backend()), slots), Hook())

        return self._kept(("pausing", slots), make)

    def bounded(self, loop_bound: int) -> "Executable":
        return self._kept(("bounded", loop_bound), lambda: self._derived(self.graph, self.entry, loop_bound))

    def cut(self, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> "Executable":
        def make() -> Executable:
            return self._derived(cut_graph(self.graph, self.entry, inputs, outputs), 0, self.loop_bound)

        return self._kept(("cut", inputs, outputs), make)

    def _derived(self, graph: Graph, entry: int, loop_bound: int | None) -> "Executable":
        derived = Executable(graph, entry, loop_bound, self.param_places)
        derived._source = weakref.ref(self)  # a cycle would hold the weights until a full collection
        return derived

    def _kept(self, key: Any, make: Callable[[], Kept]) -> Kept:
        return self.cache[key] if key in self.cache else self.cache.setdefault(key, make())

    def tensor_named(self, name: str | int) -> Tensor:
        return find_tensor(self.graph, self.entry, self.names, name)

    def constants(self, params: Mapping[str, Any]) -> dict[Slot, Any]:
        return {**self.program.frozen, **{place: params[name] for name, place in self.param_places.items()}}

    def arguments(self, params: Mapping[str, Any]) -> Arguments:
        return Arguments(self.constants(params) | self._frozen_on_device)

    @lazy
    def _frozen_on_device(self) -> dict[Slot, Any]:
        return on_device(dict(self.program.frozen))

    # As the static part of a pytree, which JAX compares, hashes, prints in its errors and exports.

    @lazy
    def _digest(self) -> str:
        return structure_digest(self.graph, self.param_places.values())

    def _custom_kernels(self) -> list[Kernel | None]:
        return [KERNELS.get(op.label) for s in self.graph.subgraphs for op in s.operators if op.custom_code]

    def _note_kernels(self) -> None:
        """A notebook may register a custom operator anew, and then load the file again.

        A caller's jit knows the model that it was given, although only a cut of that may have run.
        """
        if (kernels := self._custom_kernels()) not in self._lowered_with:
            self._lowered_with.append(kernels)
        if (source := self._source()) is not None:
            source._note_kernels()

    def _identity(self) -> tuple[Any, ...]:
        kernels = self._lowered_with or [self._custom_kernels()]
        return self.entry, self.loop_bound, self._digest, [*self.param_places], kernels

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Executable) and self._identity() == other._identity())

    def __hash__(self) -> int:
        return hash((self.entry, self.loop_bound, len(self.subgraph.operators)))

    def __repr__(self) -> str:
        bound = f", loop bound {self.loop_bound}" if self.loop_bound else ""
        return f"<graph {self._digest[:8]} of {len(self.subgraph.operators)} operators{bound}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Compiled functions cannot be pickled."""
        return Executable, (self.graph, self.entry, self.loop_bound, self._learnable)

    def to_bytes(self) -> bytes:
        facts = {"entry": self.entry, "loop_bound": self.loop_bound, "digest": self._digest}
        return pack_structure(
            self.graph, self.param_places.values(), facts | {"params": [*self.param_places]}
        )

    @classmethod
    def from_bytes(cls, packed: bytes) -> "Executable":
        graph, facts = unpack_structure(packed)
        executable = cls(graph, facts["entry"], facts["loop_bound"], facts["params"])
        vars(executable)["_digest"] = facts["digest"]  # saving may turn an empty vector into an absent one
        return executable


def on_device(tree: Any) -> Any:
    """Concrete arrays even while a caller is tracing, so that they can be kept."""
    with jax.ensure_compile_time_eval():
        return jax.device_put(tree)
