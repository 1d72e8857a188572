"""jaxrt convert"""

import re

import click

from jaxrt.converters.routes import convert

from ...data.options import DataOptions
from ...errors import quoted
from ..options.data import reading_options


def _height_and_width(_context: click.Context, _parameter: click.Parameter, text: str | None) -> object:
    if text is None:
        return None
    match = re.fullmatch("([1-9][0-9]{0,8})[xX]([1-9][0-9]{0,8})", text)
    if match is None:
        raise click.BadParameter(f"got {quoted(text)}, expected a height and a width such as 1080x1920")
    return int(match[1]), int(match[2])


@click.command("convert", short_help="Convert models, records, ranges and weights.")
@click.argument("source", metavar="IN")
@click.argument("target", metavar="OUT")
@click.option("--model", metavar="MODEL", help="The model that the records, ranges or weights belong to.")
@click.option(
    "--table-only", is_flag=True, help="Ranges: leave out the per-run groups that ONE's tools read."
)
@click.option(
    "--tza-version", type=click.IntRange(1, 2), metavar="N", help="Of the archive to write. Default: 2."
)
@click.option(
    "--image-size", callback=_height_and_width, metavar="HxW", help="Fix a denoiser's height and width."
)
@reading_options
def command(
    source: str,
    target: str,
    model: str | None,
    table_only: bool,
    tza_version: int | None,
    image_size: tuple[int, int] | None,
    data_options: DataOptions,
) -> None:
    """Convert IN, known by its contents, to the format that the suffix of OUT names.

    \b
    IN                           OUT
    Circle, TFLite, nnpackage    .circle, .tflite; .tza for its weights
    records in any form          .h5, ONE's input file (--model gives shapes and types)
    min/max HDF5, minmax.bin     .h5, .bin
    TZA archive                  .npz, .tza; .circle, .tflite as new weights for --model,
                                 or else as an Open Image Denoise network
    .npz                         .tza

    \b
        jaxrt convert model.tflite model.circle
        jaxrt convert photos/ inputs.h5 --model model.circle --scale 1/255
    """
    convert(
        None if (source, data_options.format) == ("-", "random") else source,
        target,
        model=model,
        data_options=data_options,
        table_only=table_only,
        tza_version=tza_version,
        image_size=image_size,
    )
