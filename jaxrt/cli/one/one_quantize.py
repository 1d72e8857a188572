"""Stand in for ONE's one-quantize: turn its options into the steps of circle-quantizer and record-minmax."""

import os
from pathlib import Path

import click

from ...errors import JaxrtError, quoted, warn
from ...io.files import check_output, temporary_folder
from ...quantization.settings import GRANULARITIES, boundary_types, choice, read_config
from ...ranges.estimators import Estimator
from .circle_mpqsolver import CONFIG_NAME
from .driver import Options, Step, as_flags, driver, run_steps

_METRICS = [f"print_{metric}" for metric in ("mae", "mape", "mpeir", "mse", "top1_match", "top5_match")]
_RECORDING = {
    "input_data": "The calibration data. Default: random data.",
    "input_data_format": "h5, list or dir. Default: h5.",
    "mode": "percentile or moving_average. Default: percentile.",
    "min_percentile": "Default: 1.0.",
    "max_percentile": "Default: 99.0.",
    "moving_avg_batch": f"Default: {Estimator.moving_avg_batch}.",
    "moving_avg_const": f"Default: {Estimator.moving_avg_const}.",
}
_PATTERNS = {
    "u8_layernorm_with_s16_variance": "For the pattern algorithm: a layer norm's variance is int16.",
    "u8_softmax_with_s16_sub_exp": "For the pattern algorithm: a softmax's SUB and EXP are int16.",
}
_BISECTIONS = {"auto": "auto", "i16_front": "true", "i16_back": "false"}
_VALUES = {
    "input_path": "The model to read. Required.",
    "output_path": "The model to write; the log goes beside it. Required.",
    **_RECORDING,
    "input_model_dtype": "Default: float32.",
    "input_dtype": "An older name for --input_model_dtype.",
    "quantized_dtype": "uint8, int16 or int8. Default: uint8.",
    "granularity": "layer or channel. Default: layer.",
    "input_type": "Default: the quantized type.",
    "output_type": "Default: the quantized type.",
    "quant_config": "The JSON file with settings by layer.",
    "test_data": "The data for --evaluate_result.",
    "ampq_qerror_ratio": "The error that --ampq allows: 0 is int16's, and 1 uint8's. Default: 0.5.",
    "ampq_algorithm": "bisection, which searches, or pattern. Default: bisection.",
    "bisection_type": "auto for any layers; i16_front or i16_back for one cut by depth. Default: auto.",
    "ampq_bisection_visq": "Accepted for ONE's scripts; the search measures the layers itself.",
}
_SWITCHES = {
    "TF-style_maxpool": "Give a max pool's output the scale of its input.",
    "save_min_max": "Keep the recorded ranges in the quantized model.",
    "save_intermediate": "Keep each step's model beside the output.",
    "generate_profile_data": "Write the source and operator tables.",
    "evaluate_result": "Compare the fake-quantized result with the input model.",
    **dict.fromkeys(_METRICS, "A metric for --evaluate_result."),
    "force_quantparam": "Only set each --tensor_name's --scale and --zero_point.",
    "copy_quantparam": "Only copy each --src_tensor_name's parameters to its --dst_tensor_name.",
    "fake_quantize": "Only turn a quantized model into a float one that rounds alike.",
    "requantize": "Only turn int8 into uint8; give both types.",
    "verbose": "Accepted for ONE's scripts; changes nothing.",
    "ampq": "Quantize to uint8, and choose the layers that are to be int16.",
    **_PATTERNS,
}
_REPEATED_FOR = {
    "force_quantparam": ("tensor_name", "scale", "zero_point"),
    "copy_quantparam": ("src_tensor_name", "dst_tensor_name"),
}
_LISTS = {key: f"For --{mode}. Repeatable." for mode, keys in _REPEATED_FOR.items() for key in keys}
_INPUT_FILES = ("input_path", "input_data", "test_data", "quant_config", "ampq_bisection_visq")
_SHORT = {
    "input_path": "-i",
    "output_path": "-o",
    "input_data": "-d",
    "input_data_format": "-f",
    "generate_profile_data": "-p",
    "verbose": "-V",
}


@driver("one-quantize", _VALUES, _SWITCHES, _LISTS, _SHORT)
def command(options: Options, config: str | None) -> int:
    """Quantize a model, with ONE's flags."""
    _check_usage(options, config)
    log = os.path.realpath(options["output_path"]) + ".log"
    taken = [config, *(options[key] for key in _INPUT_FILES)]
    for path in (options["output_path"], log, *_saved_intermediates(options)):
        check_output(path, taken)
        taken.append(path)
    with temporary_folder() as scratch:
        return run_steps(_steps(options, scratch), log)


def _check_usage(options: Options, config: str | None) -> None:
    options["input_model_dtype"] = options["input_model_dtype"] or options["input_dtype"]
    needed = ["input_path", "output_path"]
    needed += [key for mode, keys in _REPEATED_FOR.items() if options[mode] for key in keys]
    needed += ["input_model_dtype", "quantized_dtype"] * options["requantize"]
    needed += ["test_data"] * options["evaluate_result"]
    needed += ["input_data"] * (options["ampq"] and _algorithm(options) == "bisection")
    if missing := [f"--{key}" for key in needed if not options[key]]:
        where = f" ({quoted(config)} has none either)" if config else ""
        raise click.UsageError(f"the following arguments are required: {', '.join(missing)}{where}")
    for mode, keys in _REPEATED_FOR.items():
        if options[mode] and len({len(options[key]) for key in keys}) > 1:
            raise click.UsageError(f"--{mode} needs equally many of --{', --'.join(keys)}")
    if options["ampq"]:
        _check_ampq(options)


def _algorithm(options: Options) -> str:
    return choice(options["ampq_algorithm"] or "bisection", ("bisection", "pattern"), "--ampq_algorithm")


def _check_ampq(options: Options) -> None:
    """Check the solver's options before calibration, which takes long."""
    choice(options["input_model_dtype"] or "float32", ["float32"], "input type")
    choice(options["quantized_dtype"] or "uint8", ["uint8"], "--quantized_dtype for --ampq")
    choice(options["granularity"] or "channel", GRANULARITIES, "granularity")
    for side in ("input", "output"):
        boundary_types(options[f"{side}_type"] or None, side)
    options["bisection_type"] = choice(options["bisection_type"] or "auto", _BISECTIONS, "--bisection_type")
    ratio = options["ampq_qerror_ratio"] or "0.5"
    try:
        is_share = 0 <= float(ratio) <= 1
    except ValueError:
        is_share = False
    if not is_share:
        raise JaxrtError(f"--ampq_qerror_ratio is {quoted(ratio)}, expected a number from 0 to 1")
    unused = ["quant_config", "ampq_bisection_visq"]
    unused += ["ampq_qerror_ratio"] if _algorithm(options) == "pattern" else _PATTERNS
    for key in (key for key in unused if options[key]):
        warn(f"--ampq with the {_algorithm(options)} algorithm does not use --{key}")


def _intermediates(options: Options, folder: Path) -> dict[str, str]:
    """The paths of the models that one step writes for the next."""
    models = ["weights_fake_quant"] * (not options["ampq"]) + ["minmax_recorded"]
    models += ["fake_quant"] * options["evaluate_result"]
    return {name: str(folder / f"{Path(options['input_path']).stem}.{name}.circle") for name in models}


def _saved_intermediates(options: Options) -> list[str]:
    """What --save_intermediate writes."""
    if not options["save_intermediate"] or _single_step_flags(options):
        return []
    folder = Path(options["output_path"]).parent
    return [*_intermediates(options, folder).values(), *[str(folder / CONFIG_NAME)] * options["ampq"]]


def _steps(options: Options, scratch: Path) -> list[Step]:
    source, target = options["input_path"], options["output_path"]
    profile = as_flags(options, "generate_profile_data")
    if edit := _single_step_flags(options):
        return [("circle-quantizer", [*edit, *profile, source, target])]

    models = _intermediates(options, Path(target).parent if options["save_intermediate"] else scratch)
    rounded, recorded = source if options["ampq"] else models["weights_fake_quant"], models["minmax_recorded"]
    recording = ["--input_model", rounded, "--output_model", recorded, *as_flags(options, *_RECORDING)]
    steps: list[Step] = [("record-minmax", [*recording, *profile])]
    if options["ampq"]:
        steps.append(("circle-mpqsolver", ["--input_model", recorded, *_solver_flags(options), *profile]))
    else:
        config = read_config(options["quant_config"] or None)
        common = [
            options["input_model_dtype"] or "float32",
            options["quantized_dtype"] or config.dtype or "uint8",
            options["granularity"] or config.granularity or "layer",
            *profile,
            *(["--config", options["quant_config"]] if options["quant_config"] else []),
        ]
        final = as_flags(options, "input_type", "output_type", "TF-style_maxpool", "save_min_max")
        steps.insert(0, ("circle-quantizer", ["--quantize_dequantize_weights", *common, source, rounded]))
        steps.append(("circle-quantizer", ["--quantize_with_minmax", *common, *final, recorded, target]))
    if options["evaluate_result"]:
        fake = models["fake_quant"]
        data = ["--first_input_data", options["test_data"], "--second_input_data", options["test_data"]]
        report = as_flags(options, "input_data_format", *_METRICS)
        steps += [
            ("circle-quantizer", ["--fake_quantize", target, fake]),
            ("circle-eval-diff", ["--first_model", source, "--second_model", fake, *data, *report]),
        ]
    return steps


def _solver_flags(options: Options) -> list[str]:
    values = {
        "output_model": options["output_path"],
        "input_dtype": options["input_type"],
        "output_dtype": options["output_type"],
        "save_intermediate": options["save_intermediate"] and str(Path(options["output_path"]).parent),
    }
    words = as_flags(options, "granularity", "TF-style_maxpool", "save_min_max")
    if _algorithm(options) == "pattern":
        words += ["--patterns", *as_flags(options, *_PATTERNS)]
    else:
        values["data"], values["data_format"] = options["input_data"], options["input_data_format"]
        values["qerror_ratio"] = options["ampq_qerror_ratio"]
        values["bisection"] = _BISECTIONS[options["bisection_type"]]
    return as_flags(values, *values) + words


def _single_step_flags(options: Options) -> list[str]:
    """circle-quantizer's flags for a mode that replaces the whole flow, if any. --ampq overrides them all."""
    if options["ampq"]:
        return []
    for mode, keys in _REPEATED_FOR.items():
        if options[mode]:
            groups = zip(*(options[key] for key in keys), strict=True)
            return [word for group in groups for word in (f"--{mode}", *group)]
    if options["requantize"] and not options["fake_quantize"]:
        return ["--requantize", options["input_model_dtype"], options["quantized_dtype"]]
    return as_flags(options, "fake_quantize")
