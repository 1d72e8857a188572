"""A Circle or TFLite model as a JAX function."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, cast, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from ..circle import read_graph, write_graph
from ..circle.pytorch import Conversion, convert_module, convert_pt2
from ..circle.sources import Source
from ..errors import DataError, JaxrtError, ModelError, UnsupportedError, quoted, warn
from ..graph import Graph, Signature, Tensor
from ..io.file_kinds import is_pt2
from ..io.files import PathLike
from ..ops.core.derivatives import before_derivative
from ..ops.gradient_errors import TWIN_ADVICE
from ..ops.quantized.via_float import is_real
from .activations import Activations
from .conversion_check import check_outputs
from .display import model_html
from .evaluator import numerics
from .executable import Executable, on_device
from .float_ends import with_float_ends
from .frame import Arguments, Result, raise_faults, with_faults_as_nan
from .inputs import detached, match_inputs
from .params.checks import as_stored, check_leaf, refreshed, without_ranges
from .params.readonly import ReadOnlyParams
from .patching import by_index, replacement
from .program import Slot

Names = str | int | Iterable[str | int] | None

_UNTRAINABLE = (
    f"the model's weights are quantized, so it has no parameters to train or replace. {TWIN_ADVICE}"
)


def load(source: Source, *, signature: str | None = None, subgraph: int | None = None) -> "Model":
    """Open a Circle or TFLite file, its bytes, an nnpackage (folder or zip), or what `tico.convert` returns.

    A file that `torch.export.save` wrote, and whose name ends in .pt2, is converted as by `from_torch`.
    Opening one can run any code that it holds, so it must come from someone you trust.

    The model runs its first subgraph, unless a `signature` key or a `subgraph` index chooses another.
    """
    graph = _from_pt2(cast(PathLike, source)).graph if is_pt2(source) else read_graph(source)
    return Model(graph, signature=signature, subgraph=subgraph)


def from_torch(module: Any, example_inputs: Any) -> "Model":
    """Convert a `torch.nn.Module` with TICO, and check the result against it. Needs `jaxrt[torch]`.

    `example_inputs` is a tensor or array, a tuple of them, or a dict of keyword arguments. Their shapes
    become the model's. A float32 copy of the module is converted, in evaluation mode; yours stays as it is.

        model = jaxrt.from_torch(net, torch.randn(1, 3, 224, 224))
    """
    return _checked(convert_module(module, example_inputs))


def _from_pt2(path: PathLike) -> "Model":
    try:
        return _checked(convert_pt2(path))
    except JaxrtError as error:
        raise type(error)(f"{quoted(path)}: {error}") from error.__cause__


def _checked(conversion: Conversion) -> "Model":
    model = Model(conversion.graph)
    if not conversion.inputs:
        warn("the .pt2 file holds no example inputs, so its conversion is not checked")
        return model
    real, is_integer = model.float_io(), any(map(is_real, model.graph.tensors))
    check_outputs(real, real.outputs, conversion, is_integer)
    return model


@jax.tree_util.register_pytree_with_keys_class
class Model:
    """Call it with its inputs, by position or name; it returns a tuple in the file's output order.

    A Model is a pytree whose leaves are `params`, so `jax.jit`, `vmap` and `grad` apply.
    """

    _is_transformed = False  # whether JAX put it together, as a gradient or the result of `jax.tree.map`
    _copies: Mapping[str, np.ndarray] = {}  # of NumPy leaves, as `_graph` and `_cache` know them
    # The one leaf of a model that is quantized throughout. With none, `grad` would pass it by unnoticed.
    _stand_in: Any = np.zeros(0, np.float32)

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
        return self._run(self._executable.optimized, inputs, named, {}).outputs

    def step(
        self, state: Mapping[str, Any] | None, /, *inputs: Any, **named: Any
    ) -> tuple[dict[str, jax.Array], tuple[jax.Array, ...]]:
        """Run once from `state` (None for a fresh one), and return the new state and the outputs.

        A plain call starts from fresh state each time. This carries recurrent and resource variables on.
        """
        held = {name: detached(value) for name, value in (state or {}).items()}
        result = self._run(self._executable.optimized, inputs, named, held)
        return result.state, result.outputs

    def activations(self, /, *inputs: Any, **named: Any) -> dict[str, jax.Array]:
        """Every input and operator output of the subgraph that the model runs, by name.

        Here, as in `patch` and `cut`, a tensor's index, "op 12" or a unique part of its name will do too.
        """
        executable = self._executable
        notes = self._run(executable.capturing, inputs, named, {}).notes
        return Activations.of(executable, notes)

    def patch(self, replacements: Mapping[Any, Any], /, *inputs: Any, **named: Any) -> tuple[jax.Array, ...]:
        """Run with the named activations replaced, and return the outputs.

        A replacement is a value that broadcasts to the tensor's shape, or a function of the computed
        value. Either may be traced, so this also gives the gradient with respect to an activation.

            model.patch({"pool": 0.0}, x)
            model.patch({"conv2": lambda h: h.at[..., 3].set(0)}, x)
        """
        executable = self._executable
        patches = {
            (executable.entry, i): p for i, p in by_index(replacements, executable.tensor_named).items()
        }

        def at_pause(slot: Slot, computed: Any) -> Any:
            return replacement(patches[slot], computed, executable.subgraph.tensors[slot[1]])

        def evaluate(arguments: Arguments, inputs: Sequence[Any], state: dict[str, Any]) -> Result:
            result, _ = executable.pausing(frozenset(patches))(arguments, inputs, state, at_pause)
            return result._replace(outputs=tuple(map(jnp.asarray, result.outputs)))

        return self._run(evaluate, inputs, named, {}).outputs

    def cut(self, *, inputs: Names = None, outputs: Names = None) -> "Model":
        """The part of the model from the tensors named `inputs` to those named `outputs`, with these weights.

        Either defaults to the model's own. What the outputs do not need is left out, so this is also the
        cheap way to read a few activations: `model.cut(outputs=["conv1", "pool"])(x)`.
        """
        return self._derived(self._executable.cut(*ends_of_cut(self._executable, inputs, outputs)))

    def float_io(self) -> "Model":
        """The same model with real values in and out: a QUANTIZE or DEQUANTIZE at each quantized end.

        The ends keep their names and their order. Plain integers, such as token ids, stay as they are.
        """
        return edited(self, with_float_ends) if any(map(is_real, self.inputs + self.outputs)) else self

    def with_loop_bound(self, iterations: int) -> "Model":
        """A model whose gradients pass through WHILE loops that each run at most `iterations` times.

        Values do not depend on the bound. Differentiating a longer loop is an error, or NaN under `jit`.
        A gradient's time and memory grow with the bound, not with the iterations that ran.
        """
        return self._derived(self._executable.bounded(checked_loop_bound(iterations)))

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self._executable.subgraph.input_tensors

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self._executable.subgraph.output_tensors

    @property
    def params(self) -> dict[str, jax.Array]:
        """The learnable weights by tensor name: float32, in the file's axis order."""
        return ReadOnlyParams(self._leaves())

    def with_params(self, params: Mapping[str, Any]) -> "Model":
        """A model with these weights in place of its own. Those left out stay as they are."""
        if not isinstance(params, Mapping):
            raise DataError("`with_params` takes {tensor name: weights}, such as `other.params`")
        executable, merged = self._executable, self._current()
        if executable.is_wholly_quantized:
            raise DataError(_UNTRAINABLE)
        for name, value in params.items():
            if name not in merged:
                raise DataError(f"the model has no parameter {quoted(name)}; see `model.params` for its own")
            if np.shape(value) != executable.param_shapes[name]:
                expected = list(executable.param_shapes[name])
                raise DataError(
                    f"parameter {quoted(name)} got shape {list(np.shape(value))}, expected {expected}"
                )
            merged[name] = jnp.asarray(detached(value), jnp.float32)
        return self._assembled(executable, list(merged.values()))

    @property
    def graph(self) -> Graph:
        """Tensors, operators and their links, with the current weights."""
        self._notice_edits()
        if self._graph is None:
            stored, params, changed = self._executable.graph, self._weights(), {}
            for name, (s, index) in self._executable.param_places.items():
                tensor = stored.subgraphs[s].tensors[index]
                values = as_stored(params[name], tensor)
                if not np.array_equal(values, tensor.data):
                    changed[s, index] = tensor.with_data(values)
            graph = stored.with_tensors(changed)
            self._graph = without_ranges(graph, self._executable.entry) if changed else graph
        return self._graph

    def save(self, path: PathLike) -> None:
        """Write a TFLite file if the name ends in .tflite, and a Circle file otherwise."""
        write_graph(self.graph, path)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(t.describe() for t in side) for side in (self.inputs, self.outputs))
        return f"<Model ({inputs}) -> ({outputs}), {len(self._executable.subgraph.operators)} operators>"

    def _repr_html_(self) -> str:
        return model_html(self._executable.graph, self._executable.entry)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Executable]:
        leaves = {"quantized": self._stand_in} if self._executable.is_wholly_quantized else self._leaves()
        return [(jax.tree_util.DictKey(name), leaf) for name, leaf in leaves.items()], self._executable

    @classmethod
    def tree_unflatten(cls, executable: Executable, leaves: Sequence[Any]) -> "Model":
        if executable.is_wholly_quantized:
            if not leaves:
                raise UnsupportedError(
                    "another version of jaxrt exported this quantized model. Export it again."
                )
            model = cls._assembled(executable, [])
            (model._stand_in,) = leaves
        else:
            model = cls._assembled(executable, leaves)
        model._is_transformed = True
        return model

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cache": {}, "_copies": {}}

    @classmethod
    def _assembled(cls, executable: Executable, leaves: Sequence[Any]) -> "Model":
        model = object.__new__(cls)
        model._executable, model._graph, model._cache = executable, None, {}
        model._params = dict(zip(executable.param_places, leaves, strict=True))
        return model

    def _leaves(self) -> dict[str, Any]:
        if self._params is None:  # threads that race here store equal arrays
            self._params = on_device(self._executable.stored_params())
        return {name: self._params[name] for name in self._executable.param_places}

    def _notice_edits(self) -> None:
        """A NumPy leaf may be edited in place, which outdates all that was worked out from it."""
        if self._params and (copies := refreshed(self._copies, self._params)) is not self._copies:
            self._graph, self._cache, self._copies = None, {}, copies

    def _current(self) -> dict[str, Any]:
        """The leaves as they are at this moment, safe from later edits."""
        self._notice_edits()
        return {**self._leaves(), **self._copies}

    def _weights(self) -> dict[str, Any]:
        """The leaves, if they fit the graph. A tree may hold anything, and a stack would broadcast."""
        before_derivative(self._stand_in, _refuse_training)
        leaves = self._current()
        for name, shape in self._executable.param_shapes.items() if self._is_transformed else ():
            check_leaf(name, leaves[name], shape)
        return leaves

    def _derived(self, executable: Executable) -> "Model":
        """The same weights, or those of them that are left, in another graph."""
        params = self._params and self._current()
        if (key := (Executable, id(executable))) in self._cache:  # its weights may be on the device by now
            return self._cache[key]
        model = self._assembled(executable, [params and params[name] for name in executable.param_places])
        model._is_transformed, model._stand_in = self._is_transformed, self._stand_in
        if params is None:
            model._params, model._graph = None, executable.graph
        return self._cache.setdefault(key, model)

    def _run(
        self,
        evaluator: Callable[[Arguments, Sequence[Any], dict[str, Any]], Result],
        positional: Sequence[Any],
        named: Mapping[str, Any],
        state: dict[str, Any],
    ) -> Result:
        executable, weights = self._executable, self._weights()
        with numerics(executable.program):
            inputs = match_inputs(executable.graph, executable.entry, positional, named)
            result = evaluator(executable.arguments(weights), inputs, state)
            raise_faults(executable.program, result.faults)
            return with_faults_as_nan(result)


jax.export.register_pytree_node_serialization(
    Model,
    serialized_name="jaxrt.Model",
    serialize_auxdata=Executable.to_bytes,
    deserialize_auxdata=Executable.from_bytes,
)


# The functions below serve jaxrt's other layers, and are no part of the public surface.


def executable_of(model: Model) -> Executable:
    return model._executable


def cache_of(model: Model) -> dict[Any, Any]:
    """For what is worked out from these very weights."""
    model._notice_edits()
    return model._cache


def host_params(model: Model) -> Mapping[str, Any]:
    """The params, without putting the file's on a device if they are not there yet."""
    return model._executable.stored_params() if model._params is None else model._weights()


def ends_of_cut(
    executable: Executable, inputs: Names, outputs: Names
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    def indices(names: Names, own: tuple[int, ...]) -> tuple[int, ...]:
        if names is None:
            return own
        listed = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        return tuple(executable.tensor_named(name).index for name in listed)

    return indices(inputs, executable.subgraph.inputs), indices(outputs, executable.subgraph.outputs)


def checked_loop_bound(iterations: int) -> int:
    if isinstance(iterations, bool) or not isinstance(iterations, int | np.integer) or iterations < 1:
        raise DataError(f"the loop bound is {iterations!r}, expected a whole number of at least 1")
    return int(iterations)


def edited(model: Model, edit: Callable[..., Graph], *settings: Any) -> Model:
    """The model's weights in `edit(graph, entry, *settings)`, which must keep their unique names."""
    source = model._executable

    def make() -> Executable:
        return source._derived(edit(source.graph, source.entry, *settings), source.entry, source.loop_bound)

    return model._derived(source._kept((edit, *settings), make))


@runtime_checkable
class HasModel(Protocol):
    """A `Twin`, which lies in a higher layer."""

    def to_model(self) -> Model: ...


AnyModel = Model | HasModel | Source


def as_model(model: AnyModel) -> Model:
    if isinstance(model, Model):
        return model
    return model.to_model() if isinstance(model, HasModel) else load(model)


def _refuse_training() -> None:
    raise UnsupportedError(_UNTRAINABLE)


def _find_signature(graph: Graph, key: str | None) -> Signature | None:
    if key is None:
        return None
    for signature in graph.signatures:
        if signature.key == key:
            return signature
    known = ", ".join(quoted(signature.key) for signature in graph.signatures) or "none"
    raise ModelError(f"there is no signature {quoted(key)}: the model has {known}")
