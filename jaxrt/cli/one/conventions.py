"""Give a stand-in for one of ONE's C++ tools that tool's flag syntax, exit statuses and streams.

    @stand_in("tool", [Flag("--count", "How many.", type=int, default=1), Flag("model", "The input.")])
    def command(count: int, model: str) -> int | None:
        \"\"\"The first line is the tool's summary.\"\"\"
        with failing_with(1):
            graph = read_graph(model)

Neither click nor argparse can parse as these tools do: both read `-output` as `-o utput`, and `--name=value`
as a flag, where the tools take any word that is not exactly a flag for a positional argument.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import click

from ...errors import JaxrtError, quoted

FAILURE = 255
_MISSING = "Invalid argument. You must have missed some argument."
_SURPLUS = "Invalid argument. You've given more positional argument than necessary."


@dataclass(frozen=True)
class Flag:
    """An option or, without leading dashes, a positional argument.

    The command gets it under its name without the dashes, in lower case and with `_` for `-`: a bool if
    `values` is 0, a value if 1, a tuple if more; and a list of those if it is `repeatable`.
    """

    name: str
    help: str
    values: int = 1
    type: Callable[[str], Any] = str
    default: Any = None
    required: bool = False
    repeatable: bool = False
    short: str | None = None

    @property
    def key(self) -> str:
        return self.name.lstrip("-").replace("-", "_").lower()

    @property
    def is_positional(self) -> bool:
        return not self.name.startswith("-")


VERBOSE = Flag("--verbose", "Accepted for ONE's scripts; changes nothing.", values=0, short="-V")


@contextmanager
def failing_with(status: int, prefix: str = "ERROR: ", *, stderr: bool = True) -> Iterator[None]:
    """Turn a JaxrtError into a message and an exit status, for the failures that a tool treats apart."""
    try:
        yield
    except JaxrtError as error:
        click.echo(f"{prefix}{error}", err=stderr)
        raise click.exceptions.Exit(status) from error


def stand_in(
    tool: str, flags: Sequence[Flag], *, usage_status: int = FAILURE, usage_to_stderr: bool = False
) -> Callable[[Callable[..., int | None]], click.Command]:
    """Make a command of a function that takes `flags` as keywords. A JaxrtError exits with 255."""

    class StandIn(click.Command):
        def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
            if args[:1] in (["-h"], ["--help"]):
                click.echo(_help(tool, self.help, flags))
                ctx.exit()
            if args[:1] == ["--version"]:
                click.echo(f"{tool} version {version('jaxrt')}\njaxrt's stand-in for the tool of Samsung ONE")
                ctx.exit()
            try:
                ctx.params = _parse(args, flags)
            except click.UsageError as error:
                click.echo(error.message, err=usage_to_stderr)
                click.echo(_help(tool, self.help, flags))
                ctx.exit(usage_status)
            return []

        def invoke(self, ctx: click.Context) -> Any:
            with failing_with(FAILURE):
                return super().invoke(ctx)

    StandIn.flags = flags  # type: ignore[attr-defined]
    return click.command(tool, cls=StandIn, add_help_option=False)


def _parse(words: list[str], flags: Sequence[Flag]) -> dict[str, Any]:
    named = {name: flag for flag in flags if not flag.is_positional for name in (flag.name, flag.short)}
    waiting = [flag for flag in flags if flag.is_positional]
    given: dict[str, Any] = {}
    rest = list(words)
    while rest:
        if rest[0] in named:
            flag = named[rest.pop(0)]
        elif waiting:
            flag = waiting.pop(0)
        else:
            unknown = [word for word in words if word.startswith("-") and word not in named]
            raise click.UsageError(f"{_SURPLUS}\nNot understood: {quoted((unknown or rest)[0])}")
        texts, rest = rest[: flag.values], rest[flag.values :]
        value = _value(flag, texts)
        given[flag.key] = [*given.get(flag.key, []), value] if flag.repeatable else value
    if missing := [f.name for f in flags if (f.required or f.is_positional) and f.key not in given]:
        raise click.UsageError(f"{_MISSING}\nMissing: {', '.join(missing)}")
    return {f.key: [] if f.repeatable else f.default if f.values else False for f in flags} | given


def _value(flag: Flag, texts: list[str]) -> Any:
    if len(texts) < flag.values:
        raise click.UsageError(f"{_MISSING}\n{flag.name} takes {flag.values} value{'s' * (flag.values > 1)}")
    try:
        values = tuple(map(flag.type, texts))
    except ValueError:  # ONE would read it as 0 and go on
        problem = f"{flag.name} takes {flag.type.__name__}, not {quoted(' '.join(texts))}"
        raise click.UsageError(f"Invalid argument. {problem}.") from None
    return values[0] if flag.values == 1 else values or True


def _help(tool: str, about: str | None, flags: Sequence[Flag]) -> str:
    rows = [("-h, --help", "Show this message."), ("--version", "Show the version.")]
    for flag in flags:
        names = ", ".join(filter(None, (flag.short, flag.name)))
        note = " Required." if flag.required else "" if flag.default is None else f" Default: {flag.default}."
        rows.append((names if flag.is_positional else names + " VALUE" * flag.values, flag.help + note))
    page = click.HelpFormatter(max_width=100)
    page.write_usage(tool, " ".join(["[OPTIONS]", *(flag.name for flag in flags if flag.is_positional)]))
    page.write_paragraph()
    page.write_text(inspect.cleandoc(about or ""))
    with page.section("Arguments"):
        page.write_dl(rows)
    return page.getvalue().rstrip()
