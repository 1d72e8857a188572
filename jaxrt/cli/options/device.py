"""Add the flags that say where a model runs, and which part of it."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from ..process import prepare_jax

Command = Callable[..., Any]


def with_options(command: Command, *options: Callable[[Command], Command]) -> Command:
    """Apply click decorators, so that the help lists them in this order."""
    for option in reversed(options):
        command = option(command)
    return command


def device_options(command: Command) -> Command:
    """Passes `device` and `batch_size`, and sets JAX up before the command starts."""

    @wraps(command)
    def prepared(no_compile_cache: bool, **options: Any) -> Any:
        prepare_jax(compile_cache=not no_compile_cache)
        return command(**options)

    return with_options(
        prepared,
        click.option("--device", type=click.Choice(["cpu", "gpu"]), help="Default: the best there is."),
        click.option(
            "--batch-size",
            type=click.IntRange(min=1),
            metavar="N",
            help="Records per call to the device. Default: chosen for the model and device.",
        ),
        click.option("--no-compile-cache", is_flag=True, help="Neither use nor keep compiled code on disk."),
    )


def entry_options(command: Command) -> Command:
    """Passes `signature`, `subgraph` and `carry_state`."""
    return with_options(
        command,
        click.option("--signature", metavar="KEY", help="Run this signature instead of the first subgraph."),
        click.option(
            "--subgraph", type=click.IntRange(min=0), metavar="N", help="Run this subgraph instead."
        ),
        click.option(
            "--carry-state",
            is_flag=True,
            help="Hand recurrent state from each record to the next, instead of starting fresh.",
        ),
    )
