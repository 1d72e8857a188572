"""Quantize a float model: choose the types, make the integer graph, and check it."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields, replace
from typing import Any

from ..accuracy.equalization import equalized
from ..accuracy.rewrites import noting_equalization, with_output_names
from ..accuracy.tuning.tune import UNTUNED, Tuning, best_model
from ..circle import write_graph
from ..data.options import DataOptions
from ..errors import warn
from ..generation.naming import GivenTies
from ..graph.edit.joining import join_graphs, split_graph
from ..graph.sharing import with_shared_constants
from ..io.files import PathLike, check_output, checkpoint_of, together
from ..quantization.choices import EFFORTS
from ..quantization.counterparts import count_shared_layers, with_counterparts
from ..quantization.fake import fake_quantize
from ..quantization.preparation import quantized_activation
from ..quantization.settings import Config, Settings, WeightsOnly, choice, read_config
from ..quantization.ties import with_tied_grids
from ..ranges.estimators import Estimator
from ..ranges.ranges import Ranges
from ..runtime.model import Model, executable_of, load
from ..runtime.runner import RunOptions
from .calibrate import check_calibratable
from .quantize_blocks import quantize_blocks
from .quantize_check import check_decode, check_trial, try_on_calibration_records
from .quantize_plainly import Calibration, is_ranges_file, to_integers
from .quantize_route import Effort
from .quantize_ties import find_links, with_feed
from .quantize_types import choose_types
from .quantize_well import quantize_well
from .records import open_records
from .several_models import Models, as_one_model, graphs_by_key
from .token_records import open_prefill_records


def quantize(
    model: Models,
    data: Any = None,
    *,
    scheme: str | None = None,
    effort: str = "fast",
    target: str | None = None,
    force: bool = False,
    dtype: str | None = None,
    granularity: str | None = None,
    input_type: str | Sequence[str] | None = None,
    output_type: str | Sequence[str] | None = None,
    config: PathLike | Mapping[str, Any] | Config | None = None,
    layers: Mapping[str | int | range, str] | None = None,
    ties: GivenTies | None = None,
    weights_only: str | None = None,
    group_size: int | None = None,
    tune: bool = False,
    tune_steps: int | None = None,
    seed: int = 0,
    equalize: bool = False,
    fake: bool = False,
    tf_style_maxpool: bool = False,
    save_min_max: bool = False,
    method: str | None = None,
    min_percentile: float | None = None,
    max_percentile: float | None = None,
    moving_avg_batch: int = Estimator.moving_avg_batch,
    moving_avg_const: float = Estimator.moving_avg_const,
    data_options: DataOptions | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    carry_state: bool = False,
    checkpoint: PathLike | None = None,
    progress: bool = False,
) -> Model:
    """The best integer model of these bit widths that jaxrt can make of a float one.

    `data` is anything that `calibrate` takes; or `Ranges`, or their file, measured on this model; or None
    for a model that has ranges recorded on its tensors. Records give the best model, and need no labels.

    `scheme` is "w8a8" (the default), "w8a16", "w4a8" or "w4a16": the bits of the weights and activations in
    at least 90% of the multiply-adds. "w8" and "w4" leave activations float, and can have a scale for each
    `group_size` weights. `dtype` names the widths in another way: "uint8", "int16" or "int8". `target` is
    "circle" for ONE's types, or "tflite" for those that LiteRT runs, as int8 implies. Of a partly quantized
    model, the integer operators are kept as they are.

    `effort` "fast" optimizes the graph, and then applies each method that helps on records held aside.
    "best" also learns the rounding, in `tune_steps` gradient steps; so does `tune`. "none" rewrites nothing,
    and gives ONE's or TFLite's own bits. The same `seed` gives the same model.

    A language model is rotated, and rounded block by block; "best" learns the rotations. That work is kept
    in the file `checkpoint` until it is done, and the same call goes on from there.

    With records, a model that has collapsed is a `ModelError` unless `force`. `progress` prints on stderr
    what each method gained, and each output's cosine.

    `granularity` gives filters a scale by "channel" or by "layer". `input_type` and `output_type` are one
    type for all float inputs (outputs) or a list; by default, the activations' type, or int16 where 8 bits
    would ruin one. `weights_only` is "int4", "int8", "int16" or "float16", and needs no data. `fake` returns
    a float model that rounds as the integer one does, and also takes a quantized `model`. `equalize` first
    evens out the filters of neighbouring layers.

    `layers` gives some layers another type, as in `{"*norm*": "int16", "SOFTMAX": "float32"}`. A key is a
    name or a unique part of one, a glob, an operator kind, or positions: `12`, `"10-20"` or a `range`. Where
    two overlap, the later wins. `config` is a JSON file of such settings, in ONE's format, or its contents.

    A list of models, or {signature key: model}, becomes one model with a signature each. Equal weights stay
    equal. An output that is fed to an input, as a cache or a state is, shares its type, scale and zero point.
    Names show such `ties`, or they are given, as in `["present.*=past.*"]`; "none" asks for none. Of a
    prefill and a decode graph, `data` is for prefill, whose cache then calibrates decode.

    A `method` and its settings, as in `embed`, choose the ranges in place of jaxrt; at effort "none" the
    default is "percentile". The other arguments are those of `calibrate`.
    """
    quantized, lines = _quantize(**locals())
    if progress and lines:
        print(*lines, sep="\n", file=sys.stderr)
    return quantized


def quantize_files(
    models: Sequence[str],
    outputs: Sequence[str],
    *,
    signature: str | None,
    subgraph: int | None,
    **options: Any,
) -> list[str]:
    """`quantize` to one file, or to one for each model, for the target that their names say.

    Returns a line for each output of the model.
    """
    data, ranges, path = options.pop("data"), options.pop("ranges"), options.pop("config")
    for position, output in enumerate(outputs):
        check_output(output, [*models, data, ranges, path, *outputs[:position]])
    config = read_config(path) if path else None  # only once, since it may be a pipe
    target = "tflite" if outputs[0].lower().endswith(".tflite") else None
    graphs = graphs_by_key(models) if len(models) > 1 else {}
    graph = join_graphs(graphs) if graphs else load(models[0]).graph
    quantized, lines = _quantize(
        Model(graph, signature=signature, subgraph=subgraph),
        Ranges.load(ranges) if ranges else data,
        config=config,
        target=target,
        checkpoint=checkpoint_of(outputs[0]),
        are_several=bool(graphs),
        is_entry_chosen=(signature, subgraph) != (None, None),
        **options,
    )
    parts = split_graph(quantized.graph, graphs) if len(outputs) > 1 else [quantized.graph]
    with together():
        for part, output in zip(parts, outputs, strict=True):
            write_graph(part, output)
    return lines


def _quantize(
    model: Models,
    data: Any,
    *,
    effort: str,
    force: bool,
    tune: bool,
    tune_steps: int | None,
    equalize: bool,
    fake: bool,
    data_options: DataOptions | None,
    method: str | None,
    progress: bool,
    ties: GivenTies | None,
    checkpoint: PathLike | None,
    seed: int = 0,
    are_several: bool = False,
    is_entry_chosen: bool = False,
    **options: Any,
) -> tuple[Model, list[str]]:
    """`options` are the estimator's settings, the `RunOptions`, and the arguments of `choose_types`."""
    are_several |= isinstance(model, list | tuple | Mapping)
    model, effort = as_one_model(model), choice(effort, EFFORTS, "effort")
    graph, entry = model.graph, executable_of(model).entry
    data = Ranges.load(data) if is_ranges_file(data) else data
    settings = [options.pop(field.name) for field in fields(Estimator)[1:]]
    estimator = Estimator(Estimator.method if method is None else method, *settings)
    running = {name: options.pop(name) for name in ("device", "batch_size", "carry_state")}
    calibration = Calibration(data, data_options, estimator, running, progress)

    # 1. Check the arguments.
    calibration.refuse_unused()
    asked = Effort(effort, tune or effort == "best", tune_steps, seed, equalize, fake)
    asked.refuse_unused(graph, calibration)
    if fake and not calibration.has_data and quantized_activation(graph) and not options["weights_only"]:
        return Model(fake_quantize(graph), subgraph=entry), []
    links = find_links(graph, entry, ties)
    if links.pair and links.pair[1] == entry == 0 and calibration.has_records and not is_entry_chosen:
        entry = links.pair[0]  # the records are for prefill, wherever the file has that
        model = Model(graph, subgraph=entry)
    types = choose_types(graph, entry, is_plain=effort == "none", **options)
    types = replace(types, layers=with_counterparts(types.layers, graph, entry))  # type: ignore[arg-type]
    route = asked.route(graph, types, calibration)
    if route == "tuned" and isinstance(types, WeightsOnly):
        types = replace(types, has_tables=False)  # the twin pairs the operators of both graphs
    steps, keeps_ranges = asked.steps(route), method is not None or estimator != Estimator()
    fitting = RunOptions(**{**running, "carry_state": asked.tune and running["carry_state"]})
    tuning = Tuning(0 if route == "blocks" else steps, seed, fitting, progress)

    with ExitStack() as stack:
        if calibration.has_records:
            check_calibratable(model)
            opened = open_prefill_records if links.pair and links.pair[0] == entry else open_records
            records = stack.enter_context(opened(data, model, data_options).replayable())
            calibration = replace(calibration, data=records)
        if isinstance(types, Settings):
            found, calibration = with_feed(model, links, calibration, must_fit=are_several)
            types = replace(types, ties=found)

        # 2. Make the integer graph.
        source, trial = equalized(graph) if equalize else graph, None
        if route == "blocks":
            result, trial = quantize_blocks(
                model, source, types, calibration, keeps_ranges, seed, steps, checkpoint
            )
        elif route == "search" and isinstance(types, Settings):
            result, trial = quantize_well(
                model, source, types, calibration, keeps_ranges, tuning, scales_steps=tune_steps is None
            )
        elif route == "tuned":  # it starts both with and without equalization, and keeps the best
            floats = {UNTUNED: graph} | ({"equalized": source} if equalize else {})
            starts = {name: to_integers(start, entry, types, calibration) for name, start in floats.items()}
            result = best_model(model, source, starts, records, tuning)
        else:
            result = to_integers(source, entry, types, calibration)

        if effort != "none" and isinstance(types, Settings) and not types.output_types:
            result = with_output_names(result, graph)
        if equalize and route in ("blocks", "search"):
            result = noting_equalization(result, types.target)
        result = with_tied_grids(result, types) if isinstance(types, Settings) else result
        if effort != "none" or len(result.subgraphs) > 1:
            result = with_shared_constants(result)
        if lost := max(0, count_shared_layers(graph) - count_shared_layers(result)):
            warn(f"{lost} of the layers that the subgraphs shared now have a filter of their own in each")

        # 3. Run it.
        quantized, lines = Model(result, subgraph=entry), []
        if calibration.has_records and (progress or not force):
            trial = trial or try_on_calibration_records(model, quantized, calibration)
            lines = check_trial(model, quantized, trial, types, effort, force)
            lines += check_decode(model, quantized, calibration, types, effort, force)
    return Model(fake_quantize(result), subgraph=entry) if fake else quantized, lines
