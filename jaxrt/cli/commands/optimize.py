"""Simplify a float model: `jaxrt optimize`."""

from typing import Any

import click

from ..options.data import reading_options
from ..options.outputs import model_name


@click.command("optimize", short_help="Rewrite a float model with fewer and better operators.")
@click.argument("model")
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="OUT.circle",
    callback=model_name,
    help="Circle, or TFLite if named .tflite.",
)
@click.option("--data", metavar="PATH", help="Records to check the result on. Default: seeded inputs.")
@click.option(
    "--check/--no-check", default=True, help="Run both models, and refuse a difference. Default: on."
)
@click.option("--only", multiple=True, metavar="RULE", help="Run just this rule or family. Repeatable.")
@click.option("--also", multiple=True, metavar="RULE", help="Run this optional rule too. Repeatable.")
@click.option("--skip", multiple=True, metavar="RULE", help="Leave out this rule or family. Repeatable.")
@click.option("--nhwc-inputs", is_flag=True, help="Take each input of rank 4 with its channels last.")
@click.option("--nhwc-outputs", is_flag=True, help="Return each output of rank 4 with its channels last.")
@reading_options
def command(only: tuple[str, ...], **options: Any) -> None:
    """Write a model that computes what MODEL does, with constants, batch norms and transposes folded away.

    It prints how often each rule fired. If the result differs from MODEL, nothing is written.

    \b
        jaxrt optimize model.circle -o optimized.circle
        jaxrt optimize model.circle --data inputs.h5 --nhwc-inputs -o optimized.tflite
    """
    from ...pipelines.optimize import optimize_file

    click.echo(optimize_file(only=only or None, **options))
