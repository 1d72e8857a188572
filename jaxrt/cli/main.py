"""Find the subcommand, run it, and turn failures and warnings into messages.

Installed shims run `python -m jaxrt.cli.main TOOL`, so this module must keep its name.
"""

import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import click

from .. import limits
from ..errors import JaxrtError, JaxrtWarning, printable, printable_lines, quoted
from ..io.files import command_scope
from .process import drop_damaged_entries

# A command is the click `command` in the module of its name, with `_` for `-`: in commands/, or for a
# stand-in for one of ONE's tools in one/. The module imports JAX only once the command runs.
NATIVE = (
    "info",
    "run",
    "calibrate",
    "embed",
    "merge",
    "optimize",
    "quantize",
    "mix",
    "compare",
    "evaluate",
    "convert",
    "selftest",
    "shims",
)
STAND_INS = (
    "record-minmax",
    "minmax-embedder",
    "circle-interpreter",
    "circle-quantizer",
    "circle-eval-diff",
    "one-quantize",
    "one-create-quant-dataset",
    "rawdata2hdf5",
    "tflite2circle",
    "circle2circle",
    "one-import-tflite",
    "one-optimize",
    "one-pack",
    "onecc",
)
_PATHS = (str, bytes, os.PathLike)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*NATIVE, *STAND_INS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        folder = "commands" if cmd_name in NATIVE else "one" if cmd_name in STAND_INS else None
        return import_module(f"jaxrt.cli.{folder}.{cmd_name.replace('-', '_')}").command if folder else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError as error:  # click would exit without a word
            raise JaxrtError("the program that reads the output has closed the pipe") from error


def _parse_limits(_context: click.Context, _parameter: click.Parameter, texts: Sequence[str]) -> object:
    try:
        return limits.parse(",".join(texts))
    except JaxrtError as error:
        raise click.BadParameter(str(error)) from error


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(package_name="jaxrt")
@click.option(
    "--limits",
    "chosen",
    multiple=True,
    callback=_parse_limits,
    metavar="NAME=N,...",
    help=f"Change the sizes past which a file is refused: {', '.join(limits.NAMES)}.",
)
@click.pass_context
def jaxrt(context: click.Context, chosen: dict[str, int]) -> None:
    """Run, calibrate and quantize Circle and TFLite models with JAX."""
    context.with_resource(limits.overridden(chosen))


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    if not drop_damaged_entries(str(message)):
        click.echo(f"warning: {printable_lines(str(message))}", err=True)


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, 1 for bad input, 2 for a usage error."""
    with warnings.catch_warnings(), command_scope():
        warnings.simplefilter("always", JaxrtWarning)
        warnings.showwarning = _show_warning
        try:
            return jaxrt.main(arguments, prog_name="jaxrt", standalone_mode=False) or 0
        except click.ClickException as error:
            error.show()
            return error.exit_code
        except click.Abort:
            click.echo("interrupted", err=True)
            return 130
        except JaxrtError as error:
            return _fail(str(error))
        except OSError as error:
            name = f"{quoted(os.fsdecode(error.filename))}: " if isinstance(error.filename, _PATHS) else ""
            return _fail(name + printable(error.strerror or str(error)))
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not _is_xla_out_of_memory(error):
                raise
            detail = f" ({printable(str(error).splitlines()[0])})" if str(error) else ""
            return _fail(f"out of memory{detail}. Try smaller inputs, a lower --batch-size or more memory.")


def _is_xla_out_of_memory(error: RuntimeError) -> bool:
    if "jax" not in sys.modules:
        return False
    from ..backends.devices import is_out_of_memory

    return is_out_of_memory(error)


def _fail(message: str) -> int:
    with suppress(OSError):
        click.echo(f"error: {message}", err=True)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Python would try again as it exits, and print that failure too
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
    return 1


if __name__ == "__main__":
    sys.exit(main())
