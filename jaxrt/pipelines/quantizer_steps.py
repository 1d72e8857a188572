"""Apply one step of ONE's circle-quantizer to a graph, with ONE's own bits. It needs no JAX."""

from typing import Any

from ..errors import JaxrtError
from ..graph import Graph
from ..graph.edit.metadata import with_profile_tables
from ..quantization import editing, fake, passes
from ..quantization.settings import (
    WEIGHT_DTYPES,
    Precision,
    Settings,
    boundary_types,
    choice,
    read_config,
    type_named,
)


def quantizer_step(graph: Graph, mode: str, flags: dict[str, Any]) -> Graph:
    """`flags` are the tool's, by their names in lower case; the one named `mode` has the step's arguments."""
    if flags["generate_profile_data"]:
        graph = with_profile_tables(graph)
    words = flags[mode]
    match mode:
        case "quantize_dequantize_weights":
            return passes.round_weights(graph, _settings(graph, words, flags))
        case "quantize_with_minmax":
            return passes.quantize_graph(graph, _settings(graph, words, flags))
        case "quantize_weights":
            choice(words[0], ["float32"], "input type")
            choice(words[2], ["channel"], "granularity")
            type = type_named(words[1], WEIGHT_DTYPES, "output type")
            return passes.quantize_weights(graph, type)
        case "requantize":
            choice(words[0], ["int8"], "input type")
            choice(words[1], ["uint8"], "output type")
            return editing.requantize(graph)
        case "force_quantparam":
            return editing.force_tables(graph, [_forced(*triple) for triple in words])
        case "copy_quantparam":
            return editing.copy_tables(graph, words)
        case "fake_quantize":
            return fake.fake_quantize(graph)
    raise JaxrtError(
        "jaxrt does not convert ONNX fake quantization. Use ONE's circle-quantizer for this step."
    )


def _settings(graph: Graph, words: tuple[str, str, str], flags: dict[str, Any]) -> Settings:
    choice(words[0], ["float32"], "input type")
    return Settings(
        default=Precision.named(*words[1:]),
        layers=read_config(flags["config"]).layers_for(graph),
        input_types=boundary_types(flags["input_type"], "input"),
        output_types=boundary_types(flags["output_type"], "output"),
        tf_style_maxpool=flags["tf_style_maxpool"],
        save_min_max=flags["save_min_max"],
        as_one=True,
    )


def _forced(name: str, scale: str, zero_point: str) -> tuple[str, float, int]:
    try:
        return name, float(scale), int(zero_point)
    except ValueError as error:
        raise JaxrtError(f"--force_quantparam takes a name, a number and an integer ({error})") from None
