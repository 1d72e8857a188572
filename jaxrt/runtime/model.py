"""A Circle or TFLite model as a JAX function."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..circle import read_graph, write_graph
from ..circle.sources import Source
from ..errors import DataError, ModelError, quoted
from ..files import PathLike
from ..graph import Graph, Signature, Tensor
from .evaluator import Evaluator, numerics
from .executable import Executable, on_device
from .frame import Result, raise_faults
from .inputs import match_inputs


def load(source: Source, *, signature: str | None = None, subgraph: int | None = None) -> "Model":
    """Open a Circle or TFLite file, its bytes, or an nnpackage (folder or zip).

    The model runs its first subgraph, unless a `signature` key or a `subgraph` index chooses another.
    """
    return Model(read_graph(source), signature=signature, subgraph=subgraph)


@jax.tree_util.register_pytree_with_keys_class
class Model:
    """Call it with its inputs, by position or name; it returns a tuple in the file's output order.

    A Model is a pytree whose leaves are `params`, so `jax.jit`, `vmap` and `grad` apply.
    """

    def __init__(self, graph: Graph, *, signature: str | None = None, subgraph: int | None = None) -> None:
        chosen = _find_signature(graph, signature)
        if chosen and subgraph not in (None, chosen.subgraph):
            raise ModelError(f"signature {quoted(chosen.key)} is subgraph {chosen.subgraph}, not {subgraph}")
        entry = chosen.subgraph if chosen else subgraph or 0
        if not 0 <= entry < len(graph.subgraphs):
            raise ModelError(f"there is no subgraph {entry}: the model has {len(graph.subgraphs)}")
        self._executable = Executable(graph, entry)
        self._params: dict[str, Any] | None = None  # None until the file's are first needed
        self._graph: Graph | None = graph  # None while it lags behind new params
        self._cache: dict[Any, Any] = {}

    def __call__(self, /, *inputs: Any, **named: Any) -> tuple[jax.Array, ...]:
        return self._run(self._executable.plain, inputs, named, {}).outputs

    def step(
        self, state: Mapping[str, Any] | None, /, *inputs: Any, **named: Any
    ) -> tuple[dict[str, jax.Array], tuple[jax.Array, ...]]:
        """Run once from `state` (None for a fresh one), and return the new state and the outputs.

        A plain call starts from fresh state each time. This carries recurrent and resource variables on.
        """
        result = self._run(self._executable.plain, inputs, named, dict(state or {}))
        return result.state, result.outputs

    def activations(self, /, *inputs: Any, **named: Any) -> dict[str, jax.Array]:
        """Every input and operator output of the subgraph that the model runs, by name."""
        executable = self._executable
        notes = self._run(executable.capturing, inputs, named, {}).notes
        written = [index for op in executable.subgraph.operators for index in op.outputs]
        places = [(executable.entry, index) for index in (*executable.subgraph.inputs, *written)]
        return {executable.names[place]: notes[place] for place in places if place in notes}

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self._executable.subgraph.input_tensors

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self._executable.subgraph.output_tensors

    @property
    def params(self) -> dict[str, jax.Array]:
        """The learnable weights by tensor name: float32, in the file's axis order."""
        if self._params is None:
            self._params = on_device(self._executable.stored_params())
        return dict(self._params)

    def with_params(self, params: Mapping[str, Any]) -> "Model":
        """A model with these weights in place of its own. Those left out stay as they are."""
        merged = self.params
        for name, value in params.items():
            if name not in merged:
                raise DataError(f"the model has no parameter {quoted(name)}; see `model.params` for its own")
            if np.shape(value) != merged[name].shape:
                expected = list(merged[name].shape)
                raise DataError(
                    f"parameter {quoted(name)} got shape {list(np.shape(value))}, expected {expected}"
                )
            merged[name] = jnp.asarray(value, jnp.float32)
        return self.tree_unflatten(self._executable, list(map(merged.get, self._executable.param_places)))

    @property
    def graph(self) -> Graph:
        """Tensors, operators and their links, with the current weights."""
        if self._graph is None:
            stored, params, changed = self._executable.graph, self.params, {}
            for name, (s, index) in self._executable.param_places.items():
                tensor = stored.subgraphs[s].tensors[index]
                values = np.asarray(params[name]).astype(tensor.dtype)
                if not np.array_equal(values, tensor.data):
                    changed[s, index] = tensor.with_data(values)
            self._graph = stored.with_tensors(changed)
        return self._graph

    def save(self, path: PathLike) -> None:
        """Write a TFLite file if the name ends in .tflite, and a Circle file otherwise."""
        write_graph(self.graph, path)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(t.describe() for t in side) for side in (self.inputs, self.outputs))
        return f"<Model ({inputs}) -> ({outputs}), {len(self._executable.subgraph.operators)} operators>"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Executable]:
        params = self.params
        return [
            (jax.tree_util.DictKey(n), params[n]) for n in self._executable.param_places
        ], self._executable

    @classmethod
    def tree_unflatten(cls, executable: Executable, leaves: Sequence[Any]) -> "Model":
        model = object.__new__(cls)
        model._executable, model._graph, model._cache = executable, None, {}
        model._params = dict(zip(executable.param_places, leaves, strict=True))
        return model

    def _run(
        self, evaluator: Evaluator, positional: Sequence[Any], named: Mapping[str, Any], state: dict[str, Any]
    ) -> Result:
        executable = self._executable
        with numerics(evaluator.program):
            inputs = match_inputs(executable.graph, executable.entry, positional, named)
            result = evaluator(executable.arguments(self.params), inputs, state)
        raise_faults(evaluator.program, result.faults)
        return result


# The functions below serve jaxrt's other layers, and are no part of the public surface.


def executable_of(model: Model) -> Executable:
    return model._executable


def cache_of(model: Model) -> dict[Any, Any]:
    """For what is worked out from these very weights."""
    return model._cache


def host_params(model: Model) -> Mapping[str, Any]:
    """The params, without putting the file's on a device if they are not there yet."""
    return model._executable.stored_params() if model._params is None else model._params


def as_model(model: "Model | Source") -> Model:
    return model if isinstance(model, Model) else load(model)


def _find_signature(graph: Graph, key: str | None) -> Signature | None:
    if key is None:
        return None
    for signature in graph.signatures:
        if signature.key == key:
            return signature
    known = ", ".join(quoted(signature.key) for signature in graph.signatures) or "none"
    raise ModelError(f"there is no signature {quoted(key)}: the model has {known}")
