"""Score models side by side on the same records: `jaxrt evaluate`."""

from typing import Any

import click

from ..options.data import data_options
from ..options.device import device_options, entry_options


@click.command(short_help="Score models side by side: accuracy or perplexity, size and bit widths.")
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@data_options
@device_options
@entry_options
def command(models: tuple[str, ...], **options: Any) -> None:
    """Score each MODEL on the same records."""
    raise click.UsageError("This command is not finished.")
