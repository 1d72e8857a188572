"""A dictionary of parameters that refuses edits, which would not reach their model."""

import json
from collections.abc import Iterable
from typing import Any, TypeVar

import jax

from ...errors import JaxrtError

Value = TypeVar("Value")


def _guarded(edit: Any) -> Any:
    def method(self: "ReadOnlyParams[Any]", /, *arguments: Any, **named: Any) -> Any:
        if not self.is_copy:
            raise JaxrtError(
                "`params` is read-only. `model = model.with_params({name: value})` gives a model with other "
                "weights, and `model.params.copy()` a dictionary to edit."
            )
        return edit(self, *arguments, **named)

    return method


@jax.tree_util.register_pytree_with_keys_class
class ReadOnlyParams(dict[str, Value]):
    """Copies may be edited: those of `copy`, `|`, `pickle` and `jax.tree.map`, gradients included.

    They keep this type, because JAX maps over several trees only if their types are the same.
    """

    is_copy = False

    __setitem__, __delitem__, __ior__ = map(_guarded, (dict.__setitem__, dict.__delitem__, dict.__ior__))
    update, setdefault, clear = map(_guarded, (dict.update, dict.setdefault, dict.clear))
    pop, popitem = map(_guarded, (dict.pop, dict.popitem))

    def copy(self) -> "ReadOnlyParams[Value]":
        values = (value.copy() if isinstance(value, ReadOnlyParams) else value for value in self.values())
        return self.tree_unflatten(self, values)

    def __or__(self, other: Any) -> Any:
        return self.copy().__ior__(other)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.tree_unflatten, (list(self), list(self.values()))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Value]], tuple[str, ...]]:
        names = tuple(sorted(self))  # as for any dict
        return [(jax.tree_util.DictKey(name), self[name]) for name in names], names

    @classmethod
    def tree_unflatten(cls, names: Iterable[str], values: Iterable[Any]) -> "ReadOnlyParams[Value]":
        params = cls(zip(names, values, strict=True))
        params.is_copy = True
        return params


jax.export.register_pytree_node_serialization(
    ReadOnlyParams,
    serialized_name="jaxrt.Params",
    serialize_auxdata=lambda names: json.dumps(names).encode(),
    deserialize_auxdata=lambda packed: tuple(json.loads(bytes(packed))),
)
