"""jaxrt circle-quantizer"""

from typing import Any

from ...errors import JaxrtError
from ...graph import Graph
from ...io.files import check_output
from ...quantization.settings import (
    WEIGHT_DTYPES,
    Precision,
    Settings,
    boundary_types,
    choice,
    read_config,
    type_named,
)
from .conventions import VERBOSE, Flag, failing_with, stand_in

_TRIPLE = "Takes float32, then uint8, int16 or int8, then layer or channel."
_MODES = [
    Flag("--quantize_dequantize_weights", f"Round the weights, leaving them float. {_TRIPLE}", values=3),
    Flag("--quantize_with_minmax", f"Quantize a model that has recorded ranges. {_TRIPLE}", values=3),
    Flag(
        "--quantize_weights", "Weights only. Takes float32, then int4, int8 or int16, then channel.", values=3
    ),
    Flag("--requantize", "Takes int8 uint8.", values=2),
    Flag("--force_quantparam", "Takes a tensor, a scale and a zero point.", values=3, repeatable=True),
    Flag("--copy_quantparam", "Takes a source and a destination tensor.", values=2, repeatable=True),
    Flag("--fake_quantize", "Make a float model that rounds as this quantized one does.", values=0),
    Flag("--quantize_onnx_fq_model", "Not supported.", values=0),
]
_FLAGS = [
    *_MODES,
    Flag("--config", "The JSON file with settings by layer."),
    Flag("--input_type", "One type for all float inputs, or a comma list. Default: the quantized type."),
    Flag("--output_type", "The same for the outputs."),
    Flag("--TF-style_maxpool", "Give a max pool's output the scale of its input.", values=0),
    Flag("--save_min_max", "Keep the recorded ranges in the quantized model.", values=0),
    Flag("--generate_profile_data", "Write the source and operator tables.", values=0),
    VERBOSE,
    Flag("input", "The model to read."),
    Flag("output", "The model to write."),
]


@stand_in("circle-quantizer", _FLAGS, usage_to_stderr=True)
def command(input: str, output: str, **flags: Any) -> None:
    """Run one step of quantization, with ONE's flags."""
    from ...circle import read_graph, write_graph
    from ...quantization.metadata import with_profile_tables

    modes = [mode.key for mode in _MODES if flags[mode.key]]
    if len(modes) != 1:
        raise JaxrtError("\n    ".join(["Use only one of the options below.", *(m.name for m in _MODES)]))
    check_output(output, [input, flags["config"]])
    with failing_with(1):
        graph = read_graph(input)
    if flags["generate_profile_data"]:
        graph = with_profile_tables(graph)
    write_graph(_apply(graph, modes[0], flags), output)


def _apply(graph: Graph, mode: str, flags: dict[str, Any]) -> Graph:
    from ...quantization import editing, fake, passes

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
            return passes.quantize_weights(graph, type, as_one=True)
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
