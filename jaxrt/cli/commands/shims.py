"""Write shell scripts that run jaxrt under the names of ONE's tools: `jaxrt shims`."""

import os
import shlex
import sys
from pathlib import Path

import click

from ...errors import JaxrtError, printable, quoted
from ...io.files import atomic_path, writing
from ..main import STAND_INS

_HEADER = b"#!/bin/sh\n# Written by `jaxrt shims`, version 1.\n"
_HEADER_OF_ANY_VERSION = _HEADER.rpartition(b",")[0]


@click.command("shims", short_help="Write executables under the names of ONE's tools.")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path, readable=False))
@click.option("--force", is_flag=True, help="Replace files of those names that jaxrt did not write.")
def command(folder: Path, force: bool) -> None:
    """Write into DIR an executable for each of ONE's tools that jaxrt stands in for.

    Scripts that call record-minmax and the like then run this installation of jaxrt, once DIR is first on
    their PATH. The paths written go to stdout.

    \b
        jaxrt shims ~/jaxrt-bin && export PATH=~/jaxrt-bin:$PATH
    """
    paths = [folder / name for name in STAND_INS]
    with writing(folder):
        if not force and (foreign := [path.name for path in paths if _is_foreign(path)]):
            raise JaxrtError(
                f"{quoted(folder)} already has {', '.join(foreign)}, which jaxrt did not write. Choose "
                "another folder, or replace them with --force."
            )
        folder.mkdir(parents=True, exist_ok=True)
        for path in paths:
            _write(path)
            click.echo(printable(str(path)))


def _is_foreign(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return os.path.lexists(path)
    with open(path, "rb") as file:
        return file.read(len(_HEADER_OF_ANY_VERSION)) != _HEADER_OF_ANY_VERSION


def _write(path: Path) -> None:
    if path.is_symlink():  # replace the link, not the program that it leads to
        path.unlink()
    # -P keeps a module in the caller's working directory from shadowing ours.
    call = shlex.join([sys.executable, "-P", "-m", "jaxrt.cli.main", path.name])
    with atomic_path(path) as scratch:
        scratch.write_bytes(_HEADER + os.fsencode(f'exec {call} "$@"\n'))
    mode = path.stat().st_mode
    path.chmod(mode | (mode & 0o444) >> 2)  # whoever may read it may run it
