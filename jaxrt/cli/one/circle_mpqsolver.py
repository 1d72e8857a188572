"""The last step of `jaxrt one-quantize --ampq`, which is not a command by itself."""

import os
from typing import Any

import click

from ...data.options import DataOptions
from ...io.files import together
from ...quantization.settings import Precision, Settings, boundary_types
from ..process import prepare_jax
from .conventions import Flag, stand_in
from .record_minmax import DATA_FORMATS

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
    from ...circle import read_graph, write_graph
    from ...graph.edit.metadata import with_profile_tables
    from ...pipelines.mix import ampq_by_pattern, ampq_by_search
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
    if flags["patterns"]:
        patterns = flags["u8_layernorm_with_s16_variance"], flags["u8_softmax_with_s16_sub_exp"]
        quantized, config = ampq_by_pattern(model, settings, *patterns)
        click.echo(f"{len(config['layers'])} layers are int16")
    else:
        options, side = DataOptions(format=DATA_FORMATS[flags["data_format"]]), _SIDES[flags["bisection"]]
        found = ampq_by_search(model, settings, flags["data"], options, flags["qerror_ratio"], side)
        quantized, config = found.model, found.config
        click.echo(found)
    with together():
        write_graph(quantized.graph, output_model, tflite=False)
        if save_intermediate:
            write_config(config, os.path.join(save_intermediate, CONFIG_NAME))
