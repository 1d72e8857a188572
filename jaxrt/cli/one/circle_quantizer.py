"""Stand in for ONE's circle-quantizer: run one step of quantization on a model file."""

from typing import Any

from ...errors import JaxrtError
from ...io.files import check_output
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
    from ...pipelines.quantizer_steps import quantizer_step

    modes = [mode.key for mode in _MODES if flags[mode.key]]
    if len(modes) != 1:
        raise JaxrtError("\n    ".join(["Use only one of the options below.", *(m.name for m in _MODES)]))
    check_output(output, [input, flags["config"]])
    with failing_with(1):
        graph = read_graph(input)
    write_graph(quantizer_step(graph, modes[0], flags), output, tflite=False)
