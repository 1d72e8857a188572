"""The dictionary that `Model.activations` returns, in which a part of a name finds its tensor."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax

from ..errors import DataError, printable_lines
from ..graph.names import Candidate, Place, candidate_of, find
from .executable import Executable


class NoSuchActivationError(DataError, KeyError):
    def __str__(self) -> str:
        return printable_lines(self.args[0])  # KeyError would show the message in quotes


@jax.tree_util.register_pytree_with_keys_class
class Activations(dict[str, Any]):
    """The keys are full names. Only `[...]` takes a unique part of one, an index or "op 12".

    JAX's transforms keep the names alone, so that two models' activations are the same kind of tree.
    """

    _candidates: Sequence[Candidate] = ()

    @classmethod
    def of(cls, executable: Executable, values: Mapping[Place, Any]) -> "Activations":
        """Those of `values` that are inputs or operators' outputs, in the order that they are computed."""
        subgraph, entry = executable.subgraph, executable.entry
        written = [index for op in subgraph.operators for index in op.outputs]
        names = {i: executable.names[entry, i] for i in (*subgraph.inputs, *written) if (entry, i) in values}
        activations = cls({name: values[entry, i] for i, name in names.items()})
        activations._candidates = [candidate_of(subgraph.tensors[i], subgraph, n) for i, n in names.items()]
        return activations

    def __getitem__(self, wanted: str | int) -> Any:
        if isinstance(wanted, str) and wanted in self:
            return super().__getitem__(wanted)
        known = {candidate.name: candidate for candidate in self._candidates}
        candidates = [known.get(name, Candidate(name)) for name in self]
        try:
            found = find(wanted, candidates, "there is no activation", "the keys are their names")
        except DataError as error:
            raise NoSuchActivationError(*error.args) from None
        return self[candidates[found].name]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        names = tuple(sorted(self))  # as for any dict
        return [(jax.tree_util.DictKey(name), self[name]) for name in names], names

    @classmethod
    def tree_unflatten(cls, names: Iterable[str], values: Iterable[Any]) -> "Activations":
        return cls(zip(names, values, strict=True))


jax.export.register_pytree_node_serialization(
    Activations,
    serialized_name="jaxrt.Activations",
    serialize_auxdata=lambda names: json.dumps(names).encode(),
    deserialize_auxdata=lambda packed: tuple(json.loads(bytes(packed))),
)
