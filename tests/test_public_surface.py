"""What was released keeps working. public_surface.txt has a line for each name, with what it takes.

`python tests/test_public_surface.py` prints today's lines.
"""

import inspect
import runpy
from pathlib import Path

import click

from jaxrt.cli.main import jaxrt as root

DOCS = Path(__file__).parents[1] / "docs"
PINNED = Path(__file__).with_name("public_surface.txt")
api = runpy.run_path(str(DOCS / "make_api_reference.py"))


def arguments(value):
    """A positional one has its position, and an optional one its default."""
    for position, p in enumerate(api["parameters"](value) or ()):
        default = "" if p.default is p.empty else f"={p.default!r}".replace(" ", "")
        prefix = {p.KEYWORD_ONLY: "", p.VAR_KEYWORD: "**", p.VAR_POSITIONAL: "*"}.get(p.kind, f"{position}:")
        yield f"{prefix}{p.name}{default}"


def flags(command):
    for flag in getattr(command, "flags", ()):  # those of a stand-in for one of ONE's tools
        yield from (f"{name}!" if flag.required else name for name in (flag.short, flag.name) if name)
    for p in command.params:
        names = [f"<{p.name}>"] if isinstance(p, click.Argument) else [*p.opts, *p.secondary_opts]
        yield from (f"{name}!" if p.required else name for name in names)
        yield from (f"{names[-1]}={choice}" for choice in getattr(p.type, "choices", ()))


def surface():
    found = {}
    for name, value in [*api["exported"](), *((record.__name__, record) for record in api["RESULTS"])]:
        found[name] = list(arguments(value))
        if inspect.isclass(value):
            found[name] += [f".{field}" for field in api["fields"](value)]
            found |= {f"{name}.{member}": list(arguments(v)) for member, v in api["members"](value)}
    found["jaxrt"] = list(flags(root))
    for name in root.list_commands(None):
        found[f"jaxrt {name}"] = list(flags(root.get_command(None, name)))
    return found


def pairs(table):
    return {(name, word) for name, words in table.items() for word in ("", *words)}


def pinned():
    lines = (line.partition(":") for line in PINNED.read_text().splitlines())
    return {name: words.split() for name, _, words in lines}


def test_nothing_public_is_taken_away():
    assert not pairs(pinned()) - pairs(surface())


def test_nothing_becomes_public_unnoticed():
    assert not pairs(surface()) - pairs(pinned())


def test_the_api_reference_is_up_to_date():
    assert (DOCS / "api.md").read_text(encoding="utf-8") == api["page"]()


if __name__ == "__main__":
    for name, words in surface().items():
        print(f"{name}:", *words)
