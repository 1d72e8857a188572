"""Run each tuning method on unlabelled records, and keep the model that does best on held-out ones."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from numbers import Integral

import jax
import numpy as np

from ...analysis.metrics import relative_error
from ...backends.devices import find_devices
from ...data.records import Records
from ...errors import JaxrtError, warn
from ...graph import Graph, Subgraph
from ...graph.batch import Batch
from ...ops.core.registry import NeedsValues
from ...quantization.shared_filters import with_tuned_filters
from ...runtime.evaluator import numerics
from ...runtime.model import Model, executable_of
from ...runtime.progress import progress_bar
from ...runtime.runner import RunOptions, output_runner
from ..bias_correction import correct_biases
from ..judge import Judge
from ..twin.export import integer_graph
from ..twin.float_weights import with_plain_weights
from ..twin.twin_graph import Params, TwinGraph
from .context import Context
from .fitting import fit
from .sample import draw_sample

DEFAULT_STEPS = 2000
UNTUNED = "untuned"
METHODS: dict[str, Callable[[Context], Params | None]] = {"bias-corrected": correct_biases, "fitted": fit}
"""Each gives the twin's parameters for one candidate, or None where it does not apply."""


@dataclass(frozen=True)
class Tuning:
    steps: int
    seed: int
    settings: RunOptions
    progress: bool

    def __post_init__(self) -> None:
        for name, value in (("number of tuning steps", self.steps), ("seed", self.seed)):
            if not isinstance(value, Integral) or isinstance(value, bool) or value < 0:
                raise JaxrtError(f"the {name} must be a whole number, 0 or more, not {value!r}")
        if self.settings.carry_state:
            raise JaxrtError("tuning shuffles the records, so it cannot carry state from one to the next")
        if self.steps and find_spec("optax") is None:
            raise JaxrtError(
                "tuning needs optax. Install jaxrt with its `tune` extra, or `pip install optax`."
            )


def best_model(
    model: Model, source: Graph, quantized: Mapping[str, Graph], records: Records, tuning: Tuning
) -> Graph:
    """`quantized` has the `UNTUNED` graph first, and last the one to fit, whose float graph is `source`."""
    entry, random = executable_of(model).entry, np.random.default_rng(tuning.seed)
    graphs = dict(quantized)
    start = [*graphs.values()][-1]
    twin = TwinGraph(start, entry, _rounded_inputs(start.subgraphs[entry]))
    if not twin.rounded:
        _check_records(model, records, tuning)
    fitted, held_out = draw_sample(records, model, random, tuning.progress)
    judge = Judge(model, held_out, tuning.settings)
    device, plain = find_devices(tuning.settings.device)[0], with_plain_weights(source)
    try:
        with jax.default_device(device), numerics(twin.executable.program):
            context = Context(plain, twin, device.platform, fitted, tuning.steps, random, tuning.progress)
            can_tune = context.float_network.layers or context.float_network.outputs
            candidates = {name: method(context) for name, method in METHODS.items() if can_tune}
        graphs |= {
            name: with_tuned_filters(start, integer_graph(twin, params), entry)
            for name, params in candidates.items()
            if params
        }
    except NeedsValues:
        warn("the model has shapes that depend on its inputs' values, so no gradient can tune it")
    errors = {
        name: relative_error(judge.measure(Model(graph, subgraph=entry))) for name, graph in graphs.items()
    }
    best = min(errors, key=errors.__getitem__)  # the first, of equals
    count = len(judge.expected)
    found = ", ".join(f"{name} {100 * error:.3g}%" for name, error in errors.items())
    found = f"the outputs' error on {count} held-out record{'s' * (count != 1)}: {found}"
    if best == UNTUNED:
        warn(f"tuning gained nothing, so the model is untuned. More records may help. It found {found}")
    elif tuning.progress:
        print(f"{found}. Kept the {best} model.", file=sys.stderr)
    return graphs[best]


def fitted_graph(
    source: Graph,
    start: Graph,
    entry: int,
    records: Sequence[Batch],
    tuning: Tuning,
    unrounded: Mapping[str, np.ndarray],
) -> Graph | None:
    """`start`, fitted to its float graph. The `unrounded` filters start from those values."""
    twin, device = (
        TwinGraph(start, entry, _rounded_inputs(start.subgraphs[entry])),
        find_devices(tuning.settings.device)[0],
    )
    random = np.random.default_rng(tuning.seed)
    with suppress(NeedsValues), jax.default_device(device), numerics(twin.executable.program):
        context = Context(source, twin, device.platform, records, tuning.steps, random, tuning.progress)
        stored = twin.executable.stored_params()
        for name in context.float_weights:  # a corrected bias stays so
            is_bias = twin.weight_places[name] in twin.bias_factors and bool(unrounded)
            context.float_weights[name] = (
                stored[name] if is_bias else unrounded.get(name, context.float_weights[name])
            )
        if (context.float_network.layers or context.float_network.outputs) and (params := fit(context)):
            return with_tuned_filters(start, integer_graph(twin, params), entry)
    return None


def _check_records(model: Model, records: Records, tuning: Tuning) -> None:
    """Run records that no calibration has run: fitting would not notice an index out of range."""
    runner = output_runner(model, tuning.settings)
    with progress_bar(records.count, tuning.progress) as bar:
        for batch, _ in runner.stream(records.batches(runner.batch_size)):
            bar.update(batch.count)


def _rounded_inputs(subgraph: Subgraph) -> list[int]:
    """These keep their scales: pixels lie exactly on their levels, and no gradient would restore that."""
    conversions = [
        op for op in subgraph.operators if op.kind == "QUANTIZE" and op.inputs[0] in subgraph.inputs
    ]
    return [*subgraph.inputs, *(op.outputs[0] for op in conversions)]
