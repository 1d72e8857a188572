"""Convert a model, records, ranges or weights to another format: `jaxrt convert`."""

import re
from typing import Any

import click

from ...data.options import DataOptions
from ..options.data import parsed_by, reading_options


def _height_and_width(text: str) -> tuple[int, int]:
    match = re.fullmatch("([1-9][0-9]{0,8})[xX]([1-9][0-9]{0,8})", text)
    if match is None:
        raise ValueError(text)
    return int(match[1]), int(match[2])


_IMAGE_SIZE = parsed_by(_height_and_width, "a height and a width such as 1080x1920")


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
@click.option("--image-size", callback=_IMAGE_SIZE, metavar="HxW", help="Fix a denoiser's height and width.")
@reading_options
def command(source: str, target: str, data_options: DataOptions, **options: Any) -> None:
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
    from jaxrt.converters import convert

    is_random = (source, data_options.format) == ("-", "random")
    convert(None if is_random else source, target, data_options=data_options, **options)
