"""Turn a float model into an integer one: `jaxrt quantize`."""

from dataclasses import asdict, replace
from typing import Any

import click
from click.core import ParameterSource

from ...data.options import DataOptions
from ...errors import quoted
from ...quantization.choices import EFFORTS, SCHEMES
from ...quantization.settings import DTYPES, GRANULARITIES, LAYER_DTYPES, WEIGHTS_ONLY_DTYPES
from ...ranges.estimators import Estimator
from ..options.data import reading_options
from ..options.device import device_options, entry_options
from ..options.estimator import estimator_options
from ..options.headings import WithHeadings, heading
from ..options.outputs import model_name

_TYPES_HELP = "One type for all float {}s, such as float32, or a comma list. Default: the scheme's."


def _layer_types(
    _context: click.Context, _parameter: click.Parameter, texts: tuple[str, ...]
) -> dict[str, str]:
    layers: dict[str, str] = {}
    for text in texts:
        selector, _, word = text.rpartition("=")  # a name may hold "=" too
        if not selector or (type := word.strip().lower()) not in LAYER_DTYPES:
            raise click.BadParameter(
                f"got {quoted(text)}, expected LAYERS=TYPE, such as SOFTMAX=int16. "
                f"The types are {', '.join(LAYER_DTYPES)}."
            )
        if layers.setdefault(selector, type) != type:
            raise click.BadParameter(f"{quoted(selector)} is given two types")
    return layers


@click.command("quantize", cls=WithHeadings, short_help="Turn a float model into an integer one.")
@click.argument("model", nargs=-1, required=True, metavar="MODEL...")
@click.option(
    "-o",
    "--output",
    "outputs",
    required=True,
    multiple=True,
    metavar="Q.circle",
    callback=lambda context, parameter, paths: [model_name(context, parameter, path) for path in paths],
    help="Circle, or TFLite if named .tflite. Of several MODELs: one for all, or one for each.",
)
@click.option("--data", metavar="PATH", help="Records to calibrate on, in any form that `calibrate` takes.")
@click.option("--scheme", type=click.Choice(SCHEMES), help="Bits of weights and activations. Default: w8a8.")
@click.option(
    "--effort",
    type=click.Choice(EFFORTS),
    default="fast",
    help="Default: fast. best also learns the rounding or rotations; none gives ONE's or TFLite's own bits.",
)
@click.option(
    "--layer",
    "layers",
    multiple=True,
    callback=_layer_types,
    metavar="LAYERS=TYPE",
    help="Another type for the layers of a name, glob, kind or positions: '*norm*=int16', SOFTMAX=float32, "
    "0-9=int16. Repeatable; the last one wins.",
)
@heading("Types")
@click.option("--dtype", type=click.Choice(DTYPES), help="The activations' type, in place of --scheme.")
@click.option(
    "--weights-only", type=click.Choice(WEIGHTS_ONLY_DTYPES), help="Leave all else float32. Needs no data."
)
@click.option(
    "--group-size",
    type=click.IntRange(2),
    metavar="N",
    help="With w4 or w8: a scale for each N weights, such as 32.",
)
@click.option("--granularity", type=click.Choice(GRANULARITIES), help="Of filters' scales. Default: channel.")
@click.option("--input-type", metavar="TYPE", help=_TYPES_HELP.format("input"))
@click.option("--output-type", metavar="TYPE", help=_TYPES_HELP.format("output"))
@click.option("--config", metavar="FILE.json", help="Types by layer, in ONE's format.")
@click.option(
    "--tie",
    "ties",
    multiple=True,
    metavar="OUTPUT=INPUT",
    help="One scale for an output and the input that it is fed to: 'present.*=past.*', or by position "
    "1-60=3-62. Repeatable; none for no ties. Default: what names show, and the cache of prefill and decode.",
)
@heading("Reading the data")
@reading_options
@heading("Choosing ranges")
@click.option("--ranges", metavar="MINMAX.h5", help="Ranges measured on MODEL, in place of data.")
@estimator_options
@heading("Winning accuracy back")
@click.option("--tune", is_flag=True, help="Fit rounding, biases and ranges to the float model, on --data.")
@click.option(
    "--tune-steps", type=click.IntRange(0), metavar="N", help="Default: 2000, or fewer for a large model."
)
@click.option("--equalize", is_flag=True, help="First even out the channels' ranges between layers.")
@heading("What is written")
@click.option("--force", is_flag=True, help="Write the model even if it has collapsed.")
@click.option("--fake", is_flag=True, help="Write a float model that rounds as the integer one does.")
@click.option("--tf-style-maxpool", is_flag=True, help="Give a max pool's output the scale of its input.")
@click.option("--save-min-max", is_flag=True, help="Keep the ranges in the quantized model.")
@heading("Running")
@device_options
@entry_options
def command(
    model: tuple[str, ...],
    outputs: list[str],
    estimator: Estimator,
    data_options: DataOptions,
    **options: Any,
) -> None:
    """Write the best integer model of MODEL that the bit widths allow, and say how close it is.

    The output's name picks the types: ONE's for .circle, and those that LiteRT runs for .tflite. A MODEL with
    ranges recorded on its tensors needs neither --data nor --ranges, but data gives a better model. Without
    --method or a percentile, jaxrt chooses the ranges.

    Several MODELs are quantized together. For a language model's prefill and decode, the data is prefill's.
    Its finished blocks are kept in Q.circle.checkpoint, from which the same command goes on.

    \b
        jaxrt quantize model.circle --data inputs.h5 -o w8a8.circle
        jaxrt quantize model.tflite --data inputs.h5 --scheme w8a16 -o w8a16.tflite
        jaxrt quantize model.circle --data inputs.h5 --scheme w4a8 --effort best -o w4a8.circle
        jaxrt quantize prefill.circle decode.circle --data tokens.npy --scheme w4a16 -o pair.circle
        jaxrt quantize llm.circle --data tokens.npy --scheme w4 --group-size 32 -o w4.circle
    """
    from ...pipelines.quantize import quantize_files

    if len(outputs) not in (1, len(model)):
        raise click.UsageError(
            f"Got {len(outputs)} outputs for {len(model)} MODEL(s). Give one -o, or one for each."
        )
    if len({output.lower().endswith(".tflite") for output in outputs}) > 1:
        raise click.UsageError("The outputs share their types, so name all .tflite or none.")
    if options["data"] and options["ranges"]:
        raise click.UsageError("Give --data or --ranges, not both.")
    is_seeded = options["tune"] or (options["effort"] != "none" and (options["data"] or data_options.format))
    if is_seeded:  # one flag seeds whatever is random
        options["seed"] = data_options.seed
        if data_options.format != "random" and not data_options.sample:
            data_options = replace(data_options, seed=0)
    options |= asdict(estimator)
    if click.get_current_context().get_parameter_source("method") is ParameterSource.DEFAULT:
        options["method"] = None
    for line in quantize_files(model, outputs, data_options=data_options, progress=True, **options):
        click.echo(line)
    click.echo(
        f"wrote {', '.join(map(quoted, outputs))}; `jaxrt compare` says what each layer lost", err=True
    )
