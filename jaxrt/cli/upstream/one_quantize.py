"""jaxrt one-quantize"""

import configparser
import io
import os
import shlex
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any, TextIO

import click

from ...errors import JaxrtError, printable, quoted, warn
from ...files import atomic_path, check_output
from ...quantization.settings import read_config
from .conventions import FAILURE

SECTION = "one-quantize"
Options = dict[str, Any]
Step = tuple[str, list[str]]

_METRICS = [f"print_{metric}" for metric in ("mae", "mape", "mpeir", "mse", "top1_match", "top5_match")]
_RECORDING = {
    "input_data": "The calibration data. Default: random data.",
    "input_data_format": "h5, list or dir. Default: h5.",
    "mode": "percentile or moving_average. Default: percentile.",
    "min_percentile": "Default: 1.0.",
    "max_percentile": "Default: 99.0.",
    "moving_avg_batch": "Default: 16.",
    "moving_avg_const": "Default: 0.1.",
}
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
    **dict.fromkeys(["ampq_qerror_ratio", "ampq_algorithm", "bisection_type", "ampq_bisection_visq"], ""),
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
    **dict.fromkeys(["ampq", "u8_layernorm_with_s16_variance", "u8_softmax_with_s16_sub_exp"], ""),
}
_TUPLES = {
    "force_quantparam": ("tensor_name", "scale", "zero_point"),
    "copy_quantparam": ("src_tensor_name", "dst_tensor_name"),
}
_LISTS = {key: f"For --{mode}. Repeatable." for mode, keys in _TUPLES.items() for key in keys}
_SHORT = {
    "input_path": "-i",
    "output_path": "-o",
    "input_data": "-d",
    "input_data_format": "-f",
    "generate_profile_data": "-p",
    "verbose": "-V",
}


def _name(key: str) -> str:
    return key.replace("-", "_").lower()


def _option(key: str, help: str) -> click.Option:
    names = [*filter(None, [_SHORT.get(key)]), f"--{key}", _name(key)]
    return click.Option(names, is_flag=key in _SWITCHES, multiple=key in _LISTS, help=help, hidden=not help)


@click.command(SECTION, params=[_option(*item) for item in (_VALUES | _SWITCHES | _LISTS).items()])
@click.option("-C", "--config", metavar="FILE", help=f"An INI file with these options in [{SECTION}].")
@click.version_option(None, "-v", "--version", package_name="jaxrt", message=f"{SECTION} version %(version)s")
def command(config: str | None, **given: Any) -> int:
    """Quantize a model, with ONE's flags."""
    options = {key: given[_name(key)] for key in _VALUES | _SWITCHES | _LISTS}
    try:
        environment = _add_configuration(config, options) if config else {}
        _check_usage(options)
        log = os.path.realpath(options["output_path"]) + ".log"
        inputs = [config, *(options[key] for key in ("input_data", "test_data", "quant_config"))]
        check_output(
            options["output_path"], [*inputs, options["input_path"] if options["evaluate_result"] else None]
        )
        check_output(log, [*inputs, options["input_path"]])
        with tempfile.TemporaryDirectory() as scratch, _environment(environment):
            return _run(_steps(options, Path(scratch)), log)
    except JaxrtError as error:
        click.echo(f"{SECTION}: {type(error).__name__}: {error}", err=True)
        return FAILURE


def _add_configuration(path: str, options: Options) -> dict[str, str]:
    """Fill in what the command line left open. Returns the file's environment variables."""
    parser = configparser.ConfigParser(inline_comment_prefixes=("#", ";"))
    parser.optionxform = str  # type: ignore[assignment, method-assign]
    try:
        parser.read_string(Path(path).read_text(encoding="utf-8-sig"), printable(path))
        sections = {name: dict(parser[name]) for name in (SECTION, "Environment") if name in parser}
    except (OSError, UnicodeError, configparser.Error) as error:
        raise JaxrtError(f"cannot read the configuration {quoted(path)}: {printable(str(error))}") from error
    if SECTION not in sections:
        raise JaxrtError(f"the configuration {quoted(path)} has no section [{SECTION}]")
    for key, value in sections[SECTION].items():
        if key in _LISTS:
            options[key] = (*options[key], value)
        elif key not in options:
            if key not in parser.defaults():
                warn(f"{quoted(path)}: the key {quoted(key)} is unknown, and ignored")
        elif not options[key]:
            options[key] = bool(value) if key in _SWITCHES else value
            if key in _SWITCHES and parser.BOOLEAN_STATES.get(value.lower()) is False:
                warn(
                    f"{quoted(path)}: as in ONE, {key}={value} turns the switch on. Remove the line for off."
                )
    return sections.get("Environment", {})


def _check_usage(options: Options) -> None:
    options["input_model_dtype"] = options["input_model_dtype"] or options["input_dtype"]
    needed = ["input_path", "output_path"]
    needed += [key for mode, keys in _TUPLES.items() if options[mode] for key in keys]
    needed += ["input_model_dtype", "quantized_dtype"] * options["requantize"]
    needed += ["test_data"] * options["evaluate_result"]
    if missing := [f"--{key}" for key in needed if not options[key]]:
        raise click.UsageError(f"the following arguments are required: {', '.join(missing)}")
    for mode, keys in _TUPLES.items():
        if options[mode] and len({len(options[key]) for key in keys}) > 1:
            raise click.UsageError(f"--{mode} needs equally many of --{', --'.join(keys)}")
    if options["ampq"]:
        raise JaxrtError(
            "jaxrt has no automatic mixed precision (--ampq). Name the int16 layers in --quant_config; "
            "`jaxrt compare` shows which ones need it."
        )


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _words(options: Options, *keys: str) -> list[str]:
    """Those of `keys` that are set, as flags."""
    pairs = [[f"--{key}"] if key in _SWITCHES else [f"--{key}", options[key]] for key in keys if options[key]]
    return [word for pair in pairs for word in pair]


def _steps(options: Options, scratch: Path) -> list[Step]:
    source, target = options["input_path"], options["output_path"]
    profile = _words(options, "generate_profile_data")
    if edit := _edit(options):
        return [("circle-quantizer", [*edit, *profile, source, target])]

    config = read_config(options["quant_config"] or None)
    types = [
        options["input_model_dtype"] or "float32",
        options["quantized_dtype"] or config.dtype or "uint8",
        options["granularity"] or config.granularity or "layer",
    ]
    common = [*types, *profile, *(["--config", options["quant_config"]] if options["quant_config"] else [])]
    folder = Path(target).parent if options["save_intermediate"] else scratch
    rounded, recorded, fake = (
        str(folder / f"{Path(source).stem}.{stage}.circle")
        for stage in ("weights_fake_quant", "minmax_recorded", "fake_quant")
    )
    final = _words(options, "input_type", "output_type", "TF-style_maxpool", "save_min_max")
    recording = [*_words(options, *_RECORDING), *profile]
    steps = [
        ("circle-quantizer", ["--quantize_dequantize_weights", *common, source, rounded]),
        ("record-minmax", ["--input_model", rounded, "--output_model", recorded, *recording]),
        ("circle-quantizer", ["--quantize_with_minmax", *common, *final, recorded, target]),
    ]
    if options["evaluate_result"]:
        data = ["--first_input_data", options["test_data"], "--second_input_data", options["test_data"]]
        report = _words(options, "input_data_format", *_METRICS)
        steps += [
            ("circle-quantizer", ["--fake_quantize", target, fake]),
            ("circle-eval-diff", ["--first_model", source, "--second_model", fake, *data, *report]),
        ]
    return steps


def _edit(options: Options) -> list[str]:
    """The words for a mode that replaces the whole flow, if one is chosen."""
    for mode, keys in _TUPLES.items():
        if options[mode]:
            groups = zip(*(options[key] for key in keys), strict=True)
            return [word for group in groups for word in (f"--{mode}", *group)]
    if options["requantize"] and not options["fake_quantize"]:
        return ["--requantize", options["input_model_dtype"], options["quantized_dtype"]]
    return _words(options, "fake_quantize")


class _Tee(io.StringIO):
    """Passes text on with a prefix on each line, and copies it to the log."""

    def __init__(self, stream: TextIO, log: TextIO, prefix: str) -> None:
        super().__init__()
        self._streams, self._prefix, self._starts_line = (stream, log), prefix, True

    def write(self, text: str) -> int:
        for line in str.splitlines(text, keepends=True):
            for stream in self._streams:
                stream.write(self._prefix * self._starts_line + line)
            self._starts_line = line.endswith("\n")
        return len(text)

    def flush(self) -> None:
        self._streams[0].flush()


def _run(steps: list[Step], log_path: str) -> int:
    """Stops at the first tool that fails, and returns its status."""
    log = io.StringIO()
    try:
        for tool, words in steps:
            log.write(shlex.join([tool, *words]) + "\n")
            tool_command = import_module(f".{_name(tool)}", __package__).command
            output, errors = _Tee(sys.stdout, log, ""), _Tee(sys.stderr, log, f"{_name(tool)}: ")
            with redirect_stdout(output), redirect_stderr(errors):
                if status := tool_command.main(words, prog_name=tool, standalone_mode=False):
                    return int(status)
        return 0
    finally:
        with atomic_path(log_path) as scratch:
            scratch.write_text(log.getvalue(), encoding="utf-8", errors="backslashreplace")
