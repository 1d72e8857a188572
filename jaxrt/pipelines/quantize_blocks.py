"""Quantize a language model, or any model's weights alone, block by block."""

import hashlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.metadata import version

import jax
import numpy as np

from ..accuracy.blocks.balancing import balance
from ..accuracy.blocks.checkpoint import open_checkpoint
from ..accuracy.blocks.job import Job
from ..accuracy.blocks.rounding import round_layers
from ..accuracy.blocks.stages import obstacle
from ..accuracy.blocks.widths import Types, activation_bits, cheap_operators, with_byte_weights, with_wide
from ..accuracy.judge import Judge
from ..accuracy.layers import is_layer, layer_input
from ..accuracy.recipe import Recipe
from ..accuracy.rewrites import Plan, layers_after, optimized, with_note
from ..accuracy.rotation.rotating import rotated
from ..accuracy.rotation.streams import is_bridge
from ..accuracy.tuning.sample import pick_records
from ..accuracy.verdict import Verdict
from ..backends.devices import find_devices
from ..graph import Graph
from ..graph.batch import Batch
from ..graph.edit.draft import Draft, Op
from ..graph.edit.opening import close_drafts, open_drafts
from ..graph.fingerprint import fingerprint
from ..io.files import PathLike
from ..optimizer.building import name_new_tensors
from ..quantization.embeddings import heads, with_tied_heads
from ..quantization.settings import Settings, WeightsOnly
from ..quantization.weights_only import store_weights
from ..ranges.embedding import embed_graph
from ..ranges.estimators import Estimator
from ..ranges.tails import TailEstimator
from ..runtime.model import Model, executable_of
from ..runtime.runner import RunOptions
from .quantize_check import MOST_JUDGED, Trial, affordable
from .quantize_plainly import Calibration
from .quantize_well import without_ranges, without_records

_HELD_ASIDE = 8  # one record in so many
_MOST_FITTED, _MOST_BYTES = 512, 1 << 27  # of records; of one layer's input over all of them


def quantize_blocks(
    model: Model,
    source: Graph,
    types: Settings | WeightsOnly,
    calibration: Calibration,
    keeps_ranges: bool,
    seed: int,
    rotation_steps: int,
    checkpoint: PathLike | None,
) -> tuple[Graph, Trial | None]:
    """`source` is the model's graph, or one of the same function. Only weights can do without records."""
    entry, target = executable_of(model).entry, types.target
    graph = with_tied_heads(optimized(without_ranges(source), target))
    fitted, judged, aside = _split_records(model, open_drafts(graph)[entry], calibration, seed)
    running = RunOptions(**calibration.running)

    def say(line: str) -> None:
        if calibration.progress:
            print(line, file=sys.stderr)

    identity = _identity(graph, fitted, entry, types, seed, rotation_steps) if checkpoint else ""
    with open_checkpoint(checkpoint, identity) as kept, jax.default_device(find_devices(running.device)[0]):
        if kept.steps:
            say(f"going on from the checkpoint, which holds {len(kept.steps)} steps")
        job = Job(entry, fitted, running, calibration.progress, kept)
        graph = _rotate(graph, job, seed, rotation_steps, say)
        if isinstance(types, WeightsOnly):
            graph, drafts, types = _fit(source, graph, types, job, say)
            store_weights(drafts, types)
            graph = with_note(close_drafts(graph, drafts), target, Plan())
        else:
            graph, drafts, types = _fit(source, graph, types, job, say)
            graph = close_drafts(graph, drafts)
        del drafts, job
        if isinstance(types, Settings):
            ranges = calibration.measure(graph, entry)
            estimator: Estimator = calibration.estimator if keeps_ranges else TailEstimator(graph=graph)
            ranges = ranges if keeps_ranges else without_records(ranges, aside)
            graph = embed_graph(graph, ranges, estimator, dtype=str(types.default.type))
            graph = Recipe(graph, entry, types, keeps_ranges, is_rewritten=True).integer_graph(Plan())
        if not judged:
            return graph, None
        outputs = Judge(model, judged, running).measure(Model(graph, subgraph=entry))
    verdict = Verdict.of(model.graph, entry, outputs)
    return graph, Trial(verdict, judged, running, is_held_aside=len(aside) > 0 and not keeps_ranges)


def _split_records(
    model: Model, draft: Draft, calibration: Calibration, seed: int
) -> tuple[list[Batch], list[Batch], np.ndarray]:
    """Those to fit on and to judge by, and the numbers of those that are held aside."""
    if not calibration.has_records:
        return [], [], np.zeros(0, int)
    records = calibration.data
    order = records.start + np.random.default_rng(seed).permutation(records.count or sum(1 for _ in records))
    count = min(len(order) // _HELD_ASIDE, affordable(model, MOST_JUDGED))
    widest = max((abs(layer_input(op).tensor.size) for op in draft.operators() if is_layer(op)), default=1)
    fitted = order[count:][: np.clip(_MOST_BYTES // (4 * widest), 2, _MOST_FITTED)]
    judged = np.sort(order[: count or affordable(model, MOST_JUDGED)])
    fit_on, judge_on = pick_records(records, fitted.tolist(), judged.tolist())
    return fit_on, judge_on, order[:count]


def _identity(graph: Graph, records: Sequence[Batch], *choices: object) -> str:
    digest = hashlib.sha256(repr((version("jaxrt"), fingerprint(graph), choices)).encode())
    for array in (array for batch in records for array in batch.inputs):
        digest.update(repr(array.shape).encode() + array.tobytes())
    return digest.hexdigest()


def _rotate(graph: Graph, job: Job, seed: int, steps: int, say: Callable[[str], None]) -> Graph:
    result, how = rotated(graph, job, seed, steps), "by learned matrices" if steps else "by Hadamard matrices"
    if result.streams:
        say(f"rotated the residual stream of {result.streams} layers, {how}")
    else:
        say("not rotated: no residual stream is read only through norms whose gains fold into layers")
    if result.heads:
        say(f"rotated {result.heads} heads of values, {how}")
    else:
        say("not rotated: no attention has values with a layer of their own, and in no cache")
    return result.graph


def _fit(
    source: Graph, graph: Graph, types: Types, job: Job, say: Callable[[str], None]
) -> tuple[Graph, list[Draft], Types]:
    """The graph's drafts with scaled channels and rounded filters, and the type of each layer in them."""

    def types_in(graph: Graph, drafts: Sequence[Draft]) -> Types:
        """The user's choices under the present names, and 8 bits for the heads and bridges."""
        layers = [op for draft in drafts for op in heads(draft)]
        layers += [op for draft in drafts for op in draft.operators() if is_bridge(op)]
        return with_byte_weights(replace(types, layers=layers_after(source, graph, types.layers)), layers)

    drafts = open_drafts(graph)
    reason = obstacle(drafts[job.entry]) if job.records else "there are no records"
    if reason:
        say(f"no channels scaled, and weights rounded to the nearest step: {reason}")
        wide: list[Op] = []
    else:
        bridges = list(filter(is_bridge, drafts[job.entry].operators()))
        wide, scaled = balance(drafts, types_in(graph, drafts), bridges, job)
        say(f"scaled the channels of {scaled} layers, and widened {sum(map(is_layer, wide))}")
    if activation_bits(types) == 8:
        wide += [op for draft in drafts for op in cheap_operators(draft)]
    name_new_tensors(graph, drafts)
    graph = close_drafts(graph, drafts)
    chosen = with_wide(types_in(graph, drafts), wide)
    drafts = open_drafts(graph)
    if not reason:
        say(f"rounded {round_layers(graph, drafts, chosen, job)} layers with error feedback")
    return graph, drafts, chosen
