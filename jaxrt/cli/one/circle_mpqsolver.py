"""The last step of `jaxrt one-quantize --ampq`. It is no command of its own."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from ...errors import warn
from ...io.files import together
from ...quantization.settings import Precision, Settings, boundary_types, read_config
from ..process import prepare_jax
from .conventions import Flag, stand_in
from .record_minmax import DATA_FORMATS

if TYPE_CHECKING:
    from ...runtime.model import Model

CONFIG_NAME = "FinalConfiguration.mpq.json"
_SIDES = {"auto": None, "true": "front", "false": "back"}
_FLAGS = [
    Flag("--input_model", "The float model, with recorded ranges.", required=True),
    Flag("--output_model", "The model to write.", required=True),
    Flag("--data", "The records to judge on."),
    Flag("--data_format", "Their format.", default="h5"),
    Flag("--qerror_ratio", "0 is the error of int16, and 1 that of uint8.", type=float, default=0.5),
    Flag("--bisection", "auto for the search; true or false for int16 before or after a cut."),
    Flag("--patterns", "Follow the two switches below instead.", values=0),
    Flag("--u8_layernorm_with_s16_variance", "Compute a layer norm's variance in int16.", values=0),
    Flag("--u8_softmax_with_s16_sub_exp", "Compute a softmax's SUB and EXP in int16.", values=0),
    Flag("--granularity", "Of the uint8 layers.", default="channel"),
    Flag("--input_dtype", "The inputs' types."),
    Flag("--output_dtype", "The outputs' types."),
    Flag("--TF-style_maxpool", "Give a max pool's output the scale of its input.", values=0),
    Flag("--save_min_max", "Keep the recorded ranges in the quantized model.", values=0),
    Flag("--generate_profile_data", "Write the source and operator tables.", values=0),
    Flag("--save_intermediate", f"A folder for {CONFIG_NAME}."),
]


@stand_in("circle-mpqsolver", _FLAGS)
def command(input_model: str, output_model: str, save_intermediate: str | None, **flags: Any) -> None:
    """Choose the int16 layers of a uint8 model."""
    from ...accuracy.mixed.layers import write_config
    from ...circle import read_graph
    from ...quantization.metadata import with_profile_tables
    from ...runtime.model import Model

    prepare_jax()
    settings = Settings(
        default=Precision.named("uint8", flags["granularity"]),
        input_types=boundary_types(flags["input_dtype"], "input"),
        output_types=boundary_types(flags["output_dtype"], "output"),
        tf_style_maxpool=flags["tf_style_maxpool"],
        save_min_max=flags["save_min_max"],
        as_one=True,
    )
    graph = read_graph(input_model)
    model = Model(with_profile_tables(graph) if flags["generate_profile_data"] else graph)
    quantized, config = (_by_pattern if flags["patterns"] else _by_search)(model, settings, flags)
    with together():
        quantized.save(output_model)
        if save_intermediate:
            write_config(config, os.path.join(save_intermediate, CONFIG_NAME))


def _quantized(model: "Model", settings: Settings, config: Mapping[str, Any]) -> "Model":
    from ...quantization.passes import quantize_graph
    from ...runtime.model import Model

    layers = read_config(config).layers_for(model.graph)
    return Model(quantize_graph(model.graph, replace(settings, layers=layers)))


def _by_pattern(model: "Model", settings: Settings, flags: dict[str, Any]) -> tuple["Model", dict[str, Any]]:
    from ...accuracy.mixed.layers import config_for
    from ...accuracy.mixed.patterns import pattern_layers

    names = pattern_layers(
        model.graph,
        layer_norm=flags["u8_layernorm_with_s16_variance"],
        softmax=flags["u8_softmax_with_s16_sub_exp"],
    )
    if not names:
        warn("no pattern that was asked for is in the model, so every layer is uint8")
    click.echo(f"{len(names)} layers are int16")
    config = config_for(names, settings.default)
    return _quantized(model, settings, config), config


def _by_search(model: "Model", settings: Settings, flags: dict[str, Any]) -> tuple["Model", dict[str, Any]]:
    from ...accuracy.mixed.budget import Budget
    from ...accuracy.mixed.judge import Judge, judged_outputs
    from ...accuracy.mixed.solver import Problem, solve
    from ...data.options import DataOptions
    from ...pipelines.records import open_records
    from ...runtime import runner

    records = open_records(flags["data"], model, DataOptions(format=DATA_FORMATS[flags["data_format"]]))
    problem = Problem(
        recorded=model.graph,
        entry=0,
        settings=settings,
        build=lambda config: _quantized(model, settings, config),
        judge=Judge(model, records, judged_outputs(model, None), runner.RunOptions()),
        budget=Budget(qerror_ratio=flags["qerror_ratio"]),
        side=_SIDES[flags["bisection"]],
    )
    found = solve(problem, progress=False)
    click.echo(found)
    return found.model, found.config
