"""A quantized model that gradients can train."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...errors import DataError, ModelError, quoted, warn
from ...graph import Graph, Tensor, Usage
from ...graph.names import input_positions
from ...io.files import PathLike
from ...ops.quantized.values import dequantize
from ...quantization.passes import quantize_graph
from ...quantization.settings import Precision, Settings
from ...runtime.activations import Activations
from ...runtime.evaluator import Evaluator, numerics
from ...runtime.executable import Executable, on_device
from ...runtime.frame import Result, raise_faults, with_faults_as_nan
from ...runtime.inputs import detached, match_inputs
from ...runtime.model import AnyModel, Model, Names, as_model, checked_loop_bound, ends_of_cut, executable_of
from ...runtime.params.readonly import ReadOnlyParams
from ...runtime.patching import by_index, replacement
from ..rewrites import rewritten_like
from .export import integer_graph
from .float_weights import unrounded_start
from .integer_run import IntegerRun
from .surrogate import surrogate
from .twin_graph import KINDS, WEIGHTS, Params, TwinGraph
from .unquantized import is_grouped, quantized_tensors


class _Compiled:
    """The static part of a twin's tree, with what is compiled for it. Twins of one model have equal ones."""

    def __init__(
        self, graph: Graph, entry: int, loop_bound: int | None, whole: "_Compiled | None" = None
    ) -> None:
        interface = graph.subgraphs[entry].inputs + graph.subgraphs[entry].outputs  # applications count on it
        self.whole = whole  # what it was derived from, which settles its parameters
        self.graph: TwinGraph = TwinGraph(graph, entry, interface, loop_bound, whole.graph if whole else None)
        self.derived: dict[Any, _Compiled] = {}
        self.arguments = jax.jit(self.graph.arguments)
        self.integer_run = IntegerRun(self.graph)

    @cached_property
    def for_outputs(self) -> Evaluator:
        return surrogate(self.graph)

    @cached_property
    def for_activations(self) -> Evaluator:
        entry, tensors = self.graph.entry, self.graph.executable.subgraph.tensors
        return surrogate(self.graph, frozenset((entry, tensor.index) for tensor in tensors))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Compiled):
            return False
        return self.graph.integer == other.graph.integer and self.whole == other.whole

    def __hash__(self) -> int:
        return hash(self.graph.integer)

    def __reduce__(self) -> tuple[Any, ...]:
        """Compiled functions cannot be pickled."""
        integer = self.graph.integer
        return _Compiled, (integer.graph, integer.entry, integer.loop_bound, self.whole)


@jax.tree_util.register_pytree_with_keys_class
class Twin:
    """The differentiable twin of a quantized model: it has the model's own values, and gradients.

    `model` is quantized, in whole or in its weights only. Or it has ranges recorded on its tensors, and is
    first quantized as ONE does, to uint8 by channel. With `original`, the float model that it was made from,
    training starts from the unrounded weights.

    A Twin is a pytree whose leaves are `params`. Gradients pass straight through the rounding. Any function
    that takes a model takes a twin for its `to_model()`.

        twin = jaxrt.Twin(quantized, model)
        updates, state = optimizer.update(jax.grad(loss)(twin), state)
        optax.apply_updates(twin, updates).to_model().save("trained.circle")
    """

    def __init__(self, model: AnyModel, original: AnyModel | None = None) -> None:
        model = as_model(model)
        graph, entry = model.graph, executable_of(model).entry
        grouped = [t for t in graph.subgraphs[entry].tensors if is_grouped(t)]
        if not quantized_tensors(graph, entry):
            if grouped:
                raise ModelError(
                    "the model's weights have a scale for each group, which a twin cannot train. "
                    "Quantize it without a group size."
                )
            if not any(t.quantization and t.quantization.min for t in graph.subgraphs[entry].tensors):
                raise ModelError(
                    "the model has neither quantized tensors nor recorded ranges, so it has no twin. "
                    "Give the result of `jaxrt.quantize` or `jaxrt.embed`; a float Model trains as it is."
                )
            original = model if original is None else original
            graph = quantize_graph(graph, Settings(Precision.named("uint8", "channel")), entry)
        if grouped:
            warn(f"a twin does not train weights in groups, such as {quoted(grouped[0].name)}")
        self._compiled = _Compiled(graph, entry, executable_of(model).loop_bound)
        params = self._graph.stored_params()
        if original is not None:
            params[WEIGHTS] |= unrounded_start(
                self._graph, rewritten_like(as_model(original).graph, graph, entry)
            )
        self._params: Params = on_device(params)

    def __call__(self, /, *inputs: Any, **named: Any) -> tuple[jax.Array, ...]:
        """Real values in, real values out. A quantized input also takes its stored integers."""
        return self._outputs(self._matched(inputs, named))

    def activations(self, /, *inputs: Any, **named: Any) -> dict[str, jax.Array]:
        """Every input and operator output by name, as the real values that its integers stand for."""
        notes = self._run(self._compiled.for_activations, self._matched(inputs, named)).notes
        return Activations.of(self._graph.executable, notes)

    def patch(self, replacements: Mapping[Any, Any], /, *inputs: Any, **named: Any) -> tuple[jax.Array, ...]:
        """As `Model.patch`, in real values. A replacement is rounded and clipped as its tensor is."""
        subgraph = self._graph.executable.subgraph
        patches = by_index(replacements, self._graph.executable.tensor_named)
        known = dict(zip(subgraph.inputs, self._matched(inputs, named), strict=True))

        def computed(wanted: tuple[int, ...]) -> tuple[jax.Array, ...]:
            # Integer kernels give the values, so a replacement can only come in as an input of a part.
            return self._cut(tuple(known), wanted)._outputs(list(known.values()))

        for index in (*subgraph.inputs, *(index for op in subgraph.operators for index in op.outputs)):
            if index in patches:
                value = known[index] if index in known else computed((index,))[0]
                with numerics(self._graph.integer.program):
                    known[index] = replacement(patches[index], value, subgraph.tensors[index])
        return computed(subgraph.outputs)

    def cut(self, *, inputs: Names = None, outputs: Names = None) -> "Twin":
        """As `Model.cut`, between activations. The part has this twin's parameters, by their names."""
        executable = self._graph.executable
        ends = ends_of_cut(executable, inputs, outputs)
        for index in {*ends[0], *ends[1]} - {*executable.subgraph.outputs}:
            if (tensor := executable.subgraph.tensors[index]).usage is Usage.CONSTANT:
                raise DataError(
                    f"tensor {quoted(tensor.name)} is no activation; `twin.params` has the weights"
                )
        return self._cut(*ends)

    def with_loop_bound(self, iterations: int) -> "Twin":
        """As `Model.with_loop_bound`."""
        bound = checked_loop_bound(iterations)
        return self._derived(bound, self._graph.integer.bounded(bound))

    def float_io(self) -> "Twin":
        """The twin itself, which has real values in and out already."""
        return self

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The tensors as a call takes them: a quantized one is float32 here."""
        return self._graph.executable.subgraph.input_tensors

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self._graph.executable.subgraph.output_tensors

    @property
    def params(self) -> dict[str, dict[str, jax.Array]]:
        """Three dictionaries by tensor name. Tensors that share a scale go by the name of the first.

        "weights"      real values, before rounding
        "log_scales"   the logarithm of each scale over the model's own, so 0 at the start
        "zero_shifts"  how far each zero point has moved, as a fraction of the whole grid
        """
        return ReadOnlyParams({kind: ReadOnlyParams(self._params[kind]) for kind in KINDS})

    def with_params(self, params: Params) -> "Twin":
        """A twin with these parameters in place of its own. Those left out stay as they are."""
        merged = {kind: dict(self._params[kind]) for kind in KINDS}
        for kind, named in params.items():
            if kind not in merged or not isinstance(named, Mapping):
                kinds = ", ".join(map(quoted, KINDS))
                raise DataError(
                    f"got {quoted(str(kind))}, but a twin's parameters are dictionaries under {kinds}"
                )
            for name, value in named.items():
                if name not in merged[kind]:
                    raise DataError(f"the twin has no {kind} for {quoted(str(name))}; see `twin.params`")
                if np.shape(value) != merged[kind][name].shape:
                    shapes = f"{list(np.shape(value))}, expected {list(merged[kind][name].shape)}"
                    raise DataError(f"the {kind} for {quoted(name)} got shape {shapes}")
                merged[kind][name] = jnp.asarray(detached(value), jnp.float32)
        return self.tree_unflatten(self._compiled, [merged[kind] for kind in KINDS])

    def to_model(self) -> Model:
        """The integer model with these weights, scales and zero points."""
        return Model(self.graph, subgraph=self._graph.entry)

    @property
    def graph(self) -> Graph:
        """That of `to_model()`."""
        return integer_graph(self._graph, self._params)

    def save(self, path: PathLike) -> None:
        """Write `to_model()`."""
        self.to_model().save(path)

    def __repr__(self) -> str:
        counts = ", ".join(f"{len(self._params[kind])} {kind}" for kind in KINDS)
        return f"<Twin of {len(self._graph.executable.subgraph.operators)} operators: {counts}>"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], _Compiled]:
        return [(jax.tree_util.DictKey(kind), self._params[kind]) for kind in KINDS], self._compiled

    @classmethod
    def tree_unflatten(cls, compiled: _Compiled, children: Sequence[Any]) -> "Twin":
        twin = object.__new__(cls)
        twin._compiled, twin._params = compiled, dict(zip(KINDS, children, strict=True))
        return twin

    @property
    def _graph(self) -> TwinGraph:
        return self._compiled.graph

    def _cut(self, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> "Twin":
        return self._derived((inputs, outputs), self._graph.integer.cut(inputs, outputs))

    def _derived(self, key: Any, integer: Executable) -> "Twin":
        """The same parameters, or those of them that are left, in another graph."""
        known = self._compiled.derived
        if key not in known:
            known[key] = _Compiled(integer.graph, integer.entry, integer.loop_bound, self._compiled)
        left = known[key].graph.stored_params()
        return self.tree_unflatten(
            known[key], [{n: self._params[kind][n] for n in left[kind]} for kind in KINDS]
        )

    def _matched(self, positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        graph, entry = self._graph.executable.graph, self._graph.entry
        positions = input_positions(graph, entry)
        with numerics(self._graph.integer.program):
            positional = [self._real(value, position) for position, value in enumerate(positional)]
            named = {name: self._real(value, positions.get(name, -1)) for name, value in named.items()}
            return match_inputs(graph, entry, positional, named)

    def _outputs(self, inputs: list[Any]) -> tuple[jax.Array, ...]:
        return self._run(self._compiled.for_outputs, inputs).outputs

    def _run(self, evaluator: Evaluator, inputs: list[Any]) -> Result:
        twin = self._graph
        with numerics(evaluator.program), numerics(twin.integer.program):
            params = jax.tree.map(detached, self._params)
            # With no activation to round, the float pass is the model's own arithmetic.
            values, faults = self._compiled.integer_run(params, inputs) if twin.rounded else ({}, {})
            raise_faults(evaluator.program, faults)
            arguments = self._compiled.arguments(params)
            result = evaluator(arguments._replace(extras=(arguments.extras, values)), inputs, {})
            raise_faults(evaluator.program, result.faults)
            return with_faults_as_nan(result._replace(faults=result.faults | faults))

    def _real(self, value: Any, position: int) -> Any:
        """Dequantize an input's stored integers. Any other value is left for `match_inputs` to check."""
        twin = self._graph
        index = dict(enumerate(twin.executable.subgraph.inputs)).get(position, -1)
        tensor = twin.quantized.get((twin.entry, index))
        if tensor is None or not hasattr(value, "dtype") or value.dtype != tensor.dtype:
            return value
        return dequantize(value, tensor)
