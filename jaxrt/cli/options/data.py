"""Add the flags that say where records are and how to read them."""

import dataclasses
import functools
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import click

from ...data.options import FORMATS, INTERPOLATIONS, LAYOUTS, PRESETS, DataOptions
from ...errors import DataError, quoted
from .device import Command, with_options


def parsed_by(parse: Callable[[str], Any], expected: str) -> Command:
    """A click callback that turns the failure of `parse` into a usage error."""

    def callback(_context: click.Context, _parameter: click.Parameter, text: str | None) -> Any:
        try:
            return None if text is None else parse(text)
        except (ValueError, ArithmeticError):
            raise click.BadParameter(f"got {quoted(text or '')}, expected {expected}") from None

    return callback


def _number(text: str) -> float:
    numerator, _, denominator = text.partition("/")
    return float(Fraction(float(numerator)) / Fraction(float(denominator or 1)))


def _size(text: str) -> int | tuple[int, ...]:
    sides = tuple(map(int, text.lower().split("x")))
    return sides[0] if len(sides) == 1 else sides


def _bindings(_context: click.Context, _parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    bindings: dict[str, str] = {}
    for text in texts:
        key, _, name = text.partition("=")
        if not key or not name:
            raise click.BadParameter(f"got {quoted(text)}, expected ID=INPUT, such as 7=image")
        if bindings.setdefault(key, name) != name:
            raise click.BadParameter(f"{quoted(key)} is bound twice")
    return bindings


_NUMBERS = parsed_by(lambda text: tuple(map(_number, text.split(","))), "numbers such as 0.485,0.456,0.406")
_READING = [
    click.option("--data-format", "format", type=click.Choice(FORMATS), help="By default the data tells."),
    click.option(
        "--preset",
        type=click.Choice(list(PRESETS)),
        help="Resize, crop and normalize images as torchvision does.",
    ),
    click.option(
        "--part",
        metavar="A:B",
        help="A slice of the shuffled records: :200 to calibrate and 200: to score share none. Also 10%:.",
    ),
    click.option(
        "--limit",
        type=click.IntRange(1),
        metavar="N",
        help="Read only N records: the first, unless they are sorted by class.",
    ),
    click.option("--sample", type=click.IntRange(1), metavar="N", help="Read N records, drawn with --seed."),
    click.option("--classes", metavar="FILE", help="The model's class names in order, one a line."),
    click.option(
        "--bind",
        multiple=True,
        callback=_bindings,
        metavar="ID=INPUT",
        help="Feed a CSV's binding id, or an .npz key, to the input of this name or position. Repeatable.",
    ),
    click.option(
        "--seed", type=click.IntRange(0), default=0, metavar="N", help="For --sample and random data."
    ),
    click.option(
        "--scale",
        callback=parsed_by(_number, "a number such as 1 or 1/255"),
        metavar="X",
        help="Values become (value * scale - mean) / std. For pixels, 1/255 gives [0, 1] and 1 keeps them.",
    ),
    click.option("--mean", callback=_NUMBERS, metavar="X[,X,X]", help="One number, or one per channel."),
    click.option("--std", callback=_NUMBERS, metavar="X[,X,X]", help="One deviation, or one per channel."),
    click.option(
        "--resize",
        callback=parsed_by(_size, "a size such as 256 or 480x640"),
        metavar="N|HxW",
        help="Resize images (N is the shorter side), then cut out the centre at the model's size.",
    ),
    click.option("--crop", is_flag=True, help="Cut out an image's centre instead of stretching it."),
    click.option("--crop-pct", type=float, metavar="X", help="The share of the shorter side that is kept."),
    click.option(
        "--interpolation", type=click.Choice(INTERPOLATIONS), default="bilinear", help="Default: bilinear."
    ),
    click.option("--bgr", is_flag=True, help="Give the model an image's blue, green, red."),
    click.option(
        "--layout", type=click.Choice(LAYOUTS), help="The input's axes, where its shape does not tell."
    ),
]


def reading_options(command: Command) -> Command:
    """Add the flags that say how to read data, and pass them as `data_options`."""

    @functools.wraps(command)
    def with_data_options(**named: Any) -> Any:
        settings = {field.name: named.pop(field.name) for field in dataclasses.fields(DataOptions)}
        try:
            options = DataOptions(**settings)
        except DataError as error:
            raise click.UsageError(str(error)) from error
        return command(data_options=options, **named)

    return with_options(with_data_options, *_READING)


def data_options(command: Command) -> Command:
    """Add `--data` too, and pass `data` (None for random data) and `data_options`."""

    @functools.wraps(command)
    def with_data(data: str | None, data_options: DataOptions, **named: Any) -> Any:
        if data is None and data_options.format != "random":
            raise click.UsageError("Missing option '--data'. For a smoke test, use --data-format random.")
        return command(data=data, data_options=data_options, **named)

    return click.option(
        "--data",
        type=click.Path(readable=False),
        help="Records: HDF5, .npy, .npz, a list file, Arm NN's CSV, or a folder of raw, .npy or image files.",
    )(reading_options(with_data))
