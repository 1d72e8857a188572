"""Quantize to uint8 with some layers in int16: `jaxrt mix`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from ...data.options import DataOptions
from ...errors import quoted
from ...io.files import check_output, together
from ...quantization.settings import GRANULARITIES
from ...ranges.estimators import Estimator
from ..options.data import reading_options
from ..options.device import device_options, entry_options
from ..options.estimator import estimator_options
from ..options.outputs import model_name

_SHARE = click.FloatRange(0, 1)
_TYPES_HELP = "One type for all float {}s, such as int16, or a comma list. Default: uint8."


@click.command("mix", short_help="Quantize to uint8, with int16 only where it is needed.")
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="Q.circle", callback=model_name, help="The model.")
@click.option("--output-config", metavar="FILE.json", help="Its types by layer. Default: Q.mpq.json.")
@click.option("--data", metavar="PATH", help="Records to calibrate on, and by default to judge on.")
@click.option("--ranges", metavar="MINMAX.h5", help="Ranges measured on MODEL, in place of --data.")
@click.option("--validation", metavar="PATH", help="Records to judge on. Each candidate runs them.")
@click.option("--cosine", type=_SHARE, metavar="X", help="The least similarity with the float outputs.")
@click.option(
    "--qerror-ratio", type=_SHARE, metavar="X", help="The mean absolute error: 0 is int16's, and 1 uint8's."
)
@click.option(
    "--judge-output",
    "outputs",
    multiple=True,
    metavar="NAME|N",
    help="An output that counts. Repeatable. Default: every float one.",
)
@click.option(
    "--max-evaluations",
    type=click.IntRange(10),
    metavar="N",
    help="The most candidates to simulate. Default: 100, and 6 a layer; fewer for a large job.",
)
@click.option(
    "--granularity",
    type=click.Choice(GRANULARITIES),
    default="channel",
    help="Of the uint8 filters' scales. Default: channel.",
)
@click.option("--input-type", metavar="TYPE", help=_TYPES_HELP.format("input"))
@click.option("--output-type", metavar="TYPE", help=_TYPES_HELP.format("output"))
@click.option("--tf-style-maxpool", is_flag=True, help="Give a max pool's output the scale of its input.")
@estimator_options
@reading_options
@device_options
@entry_options
def command(
    model: str,
    output: str,
    output_config: str | None,
    data: str | None,
    ranges: str | None,
    estimator: Estimator,
    data_options: DataOptions,
    signature: str | None,
    subgraph: int | None,
    **options: Any,
) -> None:
    """Find the fewest layers of MODEL that must be int16 to meet an error budget, and quantize it so.

    The budget is --cosine or --qerror-ratio, and the integer model is run to check it. The JSON file is
    for `jaxrt quantize --effort none --config`, and for ONE's --quant_config.

    \b
        jaxrt mix model.circle --data inputs.h5 --cosine 0.99 -o mixed.circle
    """
    if (options["cosine"] is None) == (options["qerror_ratio"] is None):
        raise click.UsageError("Give one budget: --cosine, such as 0.99, or --qerror-ratio, such as 0.5.")
    if data and ranges:
        raise click.UsageError("Give --data or --ranges, not both.")
    if not (data or options["validation"] or data_options.format == "random"):
        raise click.UsageError("Give --data or, for ranges that are saved or recorded, --validation.")
    inputs = [model, data, ranges, options["validation"]]
    check_output(output, inputs)
    output_config = output_config or str(Path(output).with_suffix(".mpq.json"))
    check_output(output_config, [*inputs, output])

    from ...accuracy.mixed.layers import write_config
    from ...pipelines.mix import mix_precision
    from ...ranges.ranges import Ranges
    from ...runtime.model import load

    found = mix_precision(
        load(model, signature=signature, subgraph=subgraph),
        Ranges.load(ranges) if ranges else data,
        data_options=data_options,
        progress=True,
        **asdict(estimator),
        **options,
    )
    with together():
        found.model.save(output)
        write_config(found.config, output_config)
    click.echo(found)
    click.echo(f"wrote {quoted(output)} and {quoted(output_config)}", err=True)
