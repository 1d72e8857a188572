"""Build a stand-in for one of ONE's drivers: the Python tools that run other tools as steps and log them."""

import io
import os
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from importlib import import_module
from typing import Any, TextIO

import click

from ...errors import JaxrtError, quoted
from ...io.files import atomic_path, check_output
from .conventions import FAILURE, VERBOSE
from .ini import Fill, configured, fill_options

Options = dict[str, Any]
"""By a flag's name without the dashes, which is also its key in the INI file."""
Step = tuple[str, list[str]]
"""A tool and its arguments."""
Help = Mapping[str, str]

PATHS = {
    "input_path": "The model to read. Required.",
    "output_path": "The model to write; the log goes beside it. Required.",
}
SHORT = {"input_path": "-i", "output_path": "-o", "verbose": "-V"}
QUIET = {"verbose": VERBOSE.help}
PLANNED = "planned by onecc"  # click's `obj` for a driver whose file onecc has already looked through


def driver(
    tool: str,
    values: Help,
    switches: Help,
    lists: Help,
    short: Mapping[str, str],
    fill: Fill = fill_options,
) -> Callable[[Callable[[Options, str | None], int]], click.Command]:
    """Make a command of a function that takes the options and the path of the INI file that added to them."""
    helps = {**values, **switches, **lists}
    names = {key: key.replace("-", "_").lower() for key in helps}

    def option(key: str) -> click.Option:
        spellings = [*filter(None, [short.get(key)]), f"--{key}" if len(key) > 1 else f"-{key}", names[key]]
        return click.Option(spellings, is_flag=key in switches, multiple=key in lists, help=helps[key])

    def decorate(function: Callable[[Options, str | None], int]) -> click.Command:
        @click.command(tool, params=[*map(option, helps)], help=function.__doc__)
        @click.option("-C", "--config", metavar="FILE", help=f"An INI file with these options in [{tool}].")
        @version_option(tool)
        @click.pass_obj
        def command(origin: str | None, config: str | None, **given: Any) -> int:
            options = {key: given[name] for key, name in names.items()}
            with driver_errors(tool), ExitStack() as stack:
                if config:
                    stack.enter_context(configured(options, config, tool, fill, has_warned=origin == PLANNED))
                for key in filter(options.get, (*PATHS, "input_data")):
                    options[key] = os.path.expanduser(options[key])
                return function(options, config)

        return command

    return decorate


def version_option(tool: str) -> Callable[[Any], Any]:
    return click.version_option(
        None, "-v", "--version", package_name="jaxrt", message=f"{tool} version %(version)s"
    )


def log_path(options: Options, config: str | None) -> str:
    """Check that both paths are given, and that the log can be written beside the output."""
    if missing := [f"--{key}" for key in PATHS if not options[key]]:
        where = f" ({quoted(config)} has none either)" if config else ""
        raise click.UsageError(f"the following arguments are required: {', '.join(missing)}{where}")
    log = os.path.realpath(options["output_path"]) + ".log"
    check_output(log, [config, options["input_path"]])
    return log


def command_of(tool: str) -> click.Command:
    return import_module(f".{tool.replace('-', '_')}", __package__).command


def run_tool(tool: str, words: Sequence[str], origin: str | None = None) -> int:
    """Run a stand-in in this process, and return its status."""
    settings = {"standalone_mode": False, "help_option_names": ["-h", "--help"], "obj": origin}
    return int(command_of(tool).main(words, prog_name=tool, **settings) or 0)  # type: ignore[call-overload]


@contextmanager
def driver_errors(tool: str) -> Iterator[None]:
    """Print a JaxrtError in the words of ONE's drivers, and exit with their status."""
    try:
        yield
    except JaxrtError as error:
        click.echo(f"{tool}: {type(error).__name__}: {error}", err=True)
        raise click.exceptions.Exit(FAILURE) from error


def as_flags(options: Options, *keys: str) -> list[str]:
    """The command-line words for those of `keys` that are set."""
    pairs = [
        [f"--{key}"] if options[key] is True else [f"--{key}", options[key]] for key in keys if options[key]
    ]
    return [word for pair in pairs for word in pair]


class _Tee(io.StringIO):
    """Prefixes each line and copies it to the log, which `redirect_stdout` alone cannot."""

    def __init__(self, stream: TextIO, log: TextIO, prefix: str) -> None:
        super().__init__()
        self._streams, self._prefix, self._starts_line = (stream, log), prefix, True

    def write(self, text: str) -> int:
        for line in str.splitlines(text, keepends=True):
            for stream in self._streams:
                stream.write(self._prefix * self._starts_line + line)
            self._starts_line = line.endswith("\n")
        return len(text)

    def flush(self) -> None:
        self._streams[0].flush()


def run_steps(steps: list[Step], log_file: str) -> int:
    """Run the stand-ins in this process and write ONE's log. Returns the status of the first that fails."""
    log = io.StringIO()
    try:
        for tool, words in steps:
            log.write(shlex.join([tool, *words]) + "\n")
            name = tool.replace("-", "_")
            output, errors = _Tee(sys.stdout, log, ""), _Tee(sys.stderr, log, f"{name}: ")
            with redirect_stdout(output), redirect_stderr(errors):
                if status := run_tool(tool, words):
                    return status
        return 0
    finally:
        with atomic_path(log_file) as scratch:
            scratch.write_text(log.getvalue(), encoding="utf-8", errors="backslashreplace")
