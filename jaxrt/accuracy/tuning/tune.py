"""Win accuracy back from unlabelled records, and keep whichever model does best on others."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from numbers import Integral

import jax
import numpy as np

from ...backends.devices import find_devices
from ...data.records import Records
from ...errors import JaxrtError, warn
from ...graph import Graph, Subgraph
from ...graph.batch import Batch
from ...ops.core.registry import NeedsValues
from ...quantization.rules import FILTERED
from ...runtime.evaluator import numerics
from ...runtime.model import Model, executable_of
from ...runtime.progress import progress_bar
from ...runtime.runner import RunOptions, output_runner
from ..bias_correction import corrected
from ..judge import Judge
from ..twin.originals import original_weights, with_plain_weights
from ..twin.storing import integer_graph
from ..twin.structure import Blueprint
from .sample import FULL_STEP, Sample, draw_sample, minibatches
from .teacher import Teacher

DEFAULT_STEPS = 2000
UNTUNED = "untuned"
_PRODUCTS_PER_STEP = 4e8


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
    blueprint = Blueprint(start, entry, _rounded_inputs(start.subgraphs[entry]))
    if not blueprint.rounded:
        _check_records(model, records, tuning)
    sample = draw_sample(records, model, random, tuning.progress)
    judge = Judge(model, sample.held_out, tuning.settings)
    try:
        graphs.update(_improved(source, blueprint, sample, random, tuning))
    except NeedsValues:
        warn("the model has shapes that depend on its inputs' values, so no gradient can tune it")
    errors = {name: judge.error(Model(graph, subgraph=entry)) for name, graph in graphs.items()}
    best = min(errors, key=errors.__getitem__)  # the first, of equals
    count = sum(batch.count for batch in sample.held_out)
    found = ", ".join(f"{name} {100 * error:.3g}%" for name, error in errors.items())
    found = f"the outputs' error on {count} held-out record{'s' * (count != 1)}: {found}"
    if best == UNTUNED:
        warn(f"tuning gained nothing, so the model is untuned. More records may help. It found {found}")
    elif tuning.progress:
        print(f"{found}. Kept the {best} model.", file=sys.stderr)
    return graphs[best]


def _check_records(model: Model, records: Records, tuning: Tuning) -> None:
    """Where no calibration has run them. Fitting would not notice an index out of range, for one."""
    runner = output_runner(model, tuning.settings)
    with progress_bar(records.count, tuning.progress) as bar:
        for batch, _ in runner.stream(records.batches(runner.batch_size)):
            bar.update(batch.count)


def _rounded_inputs(subgraph: Subgraph) -> list[int]:
    """These keep their ranges. Pixels lie on their grid exactly, and no gradient would find it again."""
    conversions = [
        op for op in subgraph.operators if op.kind == "QUANTIZE" and op.inputs[0] in subgraph.inputs
    ]
    return [*subgraph.inputs, *(op.outputs[0] for op in conversions)]


def _improved(
    source: Graph, blueprint: Blueprint, sample: Sample, random: np.random.Generator, tuning: Tuning
) -> dict[str, Graph]:
    device, plain = find_devices(tuning.settings.device)[0], with_plain_weights(source)
    with jax.default_device(device), numerics(blueprint.executable.program):
        teacher = Teacher(plain, blueprint, device.platform)
        if not (teacher.network.layers or teacher.network.outputs):
            return {}
        size = _records_per_step(blueprint, sample.fitted[0])
        survey, originals = teacher.survey(sample.fitted[0], size), original_weights(blueprint, plain)
        found = {"bias-corrected": corrected(blueprint, teacher, survey, originals)}
        if tuning.steps:
            from .fitting import Fitting  # needs optax

            fitting = Fitting(blueprint, teacher, survey, originals)
            batches, count = minibatches(sample.fitted, size, random), sum(b.count for b in sample.fitted)
            with progress_bar(tuning.steps, tuning.progress) as bar:
                bar.unit = " steps"
                found["fitted"] = fitting.run(batches, count, tuning.steps, bar)
    return {name: integer_graph(blueprint, params) for name, params in found.items()}


def _records_per_step(blueprint: Blueprint, records: Batch) -> int:
    """Fewer for a large model, each of whose records holds many examples of a filter's input."""
    subgraph = blueprint.executable.subgraph
    products = 1.0
    for op in (op for op in subgraph.operators if op.kind in FILTERED):
        filter, output = subgraph.tensors[op.inputs[1]], subgraph.tensors[op.outputs[0]]
        products += output.size * filter.size / max(*output.shape[-1:], 1)
    declared = sum(tensor.size for tensor in subgraph.input_tensors)
    growth = sum(array[0].size for array in records.inputs) / max(1, declared)
    return int(np.clip(_PRODUCTS_PER_STEP / (products * max(growth, 1)), 1, FULL_STEP))
