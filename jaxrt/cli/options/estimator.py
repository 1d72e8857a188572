"""The flags that choose how many runs' ranges become one."""

import functools
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import click

from ...errors import JaxrtError
from ...ranges.estimators import METHODS, Estimator
from ...ranges.thresholds import LEVELS

_FLAGS: dict[str, tuple[click.ParamType, str]] = {
    "method": (
        click.Choice(METHODS),
        "How one range is chosen. The first two are ONE's; the others read histograms.",
    ),
    "min_percentile": (
        click.FloatRange(0, 100),
        "Of the records' minima (default 1), or of the values (0.01).",
    ),
    "max_percentile": (
        click.FloatRange(0, 100),
        "Of the records' maxima (default 99), or of the values (99.99).",
    ),
    "moving_avg_batch": (click.IntRange(1), "Records in each step of the moving average."),
    "moving_avg_const": (click.FloatRange(0, 1), "Weight of each new step of the moving average."),
}

dtype_option = click.option(
    "--dtype",
    type=click.Choice(list(LEVELS)),
    default="uint8",
    show_default=True,
    help="The type that entropy and mse choose ranges for.",
)


def estimator_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the flags, and pass the command one `estimator` in their place."""

    @functools.wraps(command)
    def with_estimator(**options: Any) -> Any:
        try:
            estimator = Estimator(**{name: options.pop(name) for name in _FLAGS})
            estimator.refuse_unused()
        except JaxrtError as error:
            raise click.UsageError(str(error)) from error
        return command(estimator=estimator, **options)

    for field in reversed(fields(Estimator)):
        type, help = _FLAGS[field.name]
        flag = "--" + field.name.replace("_", "-")
        metavar = {click.IntRange: "N", click.FloatRange: "X"}.get(type.__class__)
        option = click.option(
            flag, type=type, default=field.default, show_default=True, metavar=metavar, help=help
        )
        option(with_estimator)
    return with_estimator
