"""The flags that choose how many runs' ranges become one."""

import functools
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import click

from ..calibration.estimators import METHODS, Estimator
from ..errors import JaxrtError

_FLAGS: dict[str, tuple[click.ParamType, str]] = {
    "method": (click.Choice(METHODS), "How the records' minima and maxima become one range."),
    "min_percentile": (click.FloatRange(0, 100), "Percentile of the records' minima."),
    "max_percentile": (click.FloatRange(0, 100), "Percentile of the records' maxima."),
    "moving_avg_batch": (click.IntRange(1), "Records in each step of the moving average."),
    "moving_avg_const": (click.FloatRange(0, 1), "Weight of each new step of the moving average."),
}


def estimator_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the flags, and pass the command one `estimator` in their place."""

    @functools.wraps(command)
    def with_estimator(**options: Any) -> Any:
        try:
            estimator = Estimator(**{name: options.pop(name) for name in _FLAGS})
        except JaxrtError as error:
            raise click.UsageError(str(error)) from error
        return command(estimator=estimator, **options)

    for field in reversed(fields(Estimator)):
        type, help = _FLAGS[field.name]
        flag = "--" + field.name.replace("_", "-")
        click.option(flag, type=type, default=field.default, show_default=True, help=help)(with_estimator)
    return with_estimator
