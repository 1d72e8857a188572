"""Score models side by side on the same records: `jaxrt evaluate`."""

from functools import partial
from typing import Any

import click

from ...data.options import DataOptions
from ..options.data import data_options
from ..options.device import device_options, entry_options
from ..options.headings import WithHeadings, heading


@click.command(
    cls=WithHeadings, short_help="Score models side by side: accuracy or perplexity, size and bit widths."
)
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option(
    "--labels",
    metavar="LABELS",
    help="A table of files and classes, class numbers in order, or an array's key. "
    "Default: those of the data, such as its class folders.",
)
@click.option(
    "--metric",
    type=click.Choice(["top1", "top5", "perplexity", "none"]),
    help="Default: top1, given labels. With none, the models are only compared.",
)
@click.option("--output", metavar="NAME|N", help="The output to score, where a model has several.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of the table.")
@heading("Reading the data")
@data_options
@heading("Running")
@device_options
@entry_options
def command(
    models: tuple[str, ...],
    data: Any,
    data_options: DataOptions,
    labels: str | None,
    metric: str | None,
    output: str | None,
    as_json: bool,
    signature: str | None,
    subgraph: int | None,
    **running: Any,
) -> None:
    """Score each MODEL on the same records, with a 95% confidence interval.

    Each model after the first also gets its agreement and cosine with the first, for which no labels are
    needed. Nor does perplexity need any. Integer models take real values.

    \b
        jaxrt evaluate model.circle quantized.circle --data inputs.npy --labels labels.npy
        jaxrt evaluate lm.circle --data tokens.npy --metric perplexity --json
    """
    from ...pipelines.evaluate import evaluate_with
    from ...runtime.model import load
    from ...runtime.runner import RunOptions

    opened, settings = partial(load, signature=signature, subgraph=subgraph), RunOptions(**running)
    scores = evaluate_with(opened, models, data, labels, metric, output, data_options, settings, True)
    click.echo(scores.to_json() if as_json else str(scores))
