"""Read the INI files of ONE's drivers, and apply their keys and environment variables."""

import configparser
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...errors import DataError, quoted, warn
from ...io.file_kinds import explain
from ...io.text import excerpt, read_text
from ...quantization.settings import nearest_key

_ENVIRONMENT = "Environment"
# Other variables would let a file load libraries (PJRT_NAMES_AND_LIBRARY_PATHS), write anywhere (XLA_FLAGS)
# or lift the limits. ONE's own, such as LUCI_LOG, mean nothing to jaxrt.
_SETTABLE = ("CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS")
_MISSPELT = 0.8  # the likeness to a known key


def read_ini(path: str, section: str) -> tuple[dict[str, str], dict[str, str], set[str]]:
    """The keys of `section`, the environment variables, and the keys that come from [DEFAULT]."""
    parser = configparser.ConfigParser(inline_comment_prefixes=("#", ";"))
    parser.optionxform = str  # type: ignore[assignment, method-assign]
    try:
        if (text := read_text(path)) is None:
            raise DataError("it is binary, expected text")
        parser.read_file(io.StringIO(text, newline=None), "the file")
        variables = dict(parser[_ENVIRONMENT]) if _ENVIRONMENT in parser else {}
        return dict(parser.items(section)), variables, set(parser.defaults())
    except (OSError, DataError, configparser.Error) as error:
        said = getattr(error, "strerror", None) or " ".join(str(error).split())[:200]  # it may quote the file
        problem = explain(path, "an INI file") or said
        raise DataError(f"cannot read the configuration {quoted(path)}: {problem}") from error


@contextmanager
def configured(options: dict[str, Any], path: str, section: str) -> Iterator[None]:
    """Fill in what the command line left open, and set the file's environment variables for the block.

    In `options`, a switch is a bool and a repeatable flag a tuple.
    """
    keys, variables, defaults = read_ini(path, section)
    if others := sorted(variables.keys() - {*_SETTABLE, *defaults}):
        warn(
            f"{quoted(path)}: [{_ENVIRONMENT}] sets only {' and '.join(_SETTABLE)}, so "
            f"{excerpt(', '.join(others))} is ignored. Set it in the shell if jaxrt should see it."
        )
    for key, value in keys.items():
        if isinstance(options.get(key), tuple):
            options[key] += (value,)
        elif options.get(key) is False:
            options[key] = bool(value)
            if configparser.ConfigParser.BOOLEAN_STATES.get(value.lower()) is False:
                warn(
                    f"{quoted(path)}: as in ONE, {key}={value} turns the switch on. Remove the line for off."
                )
        elif key in options:
            options[key] = options[key] or value
        elif key not in defaults:
            # ONE ignores any unknown key. A misspelt one would give a model with another setting than meant.
            if meant := nearest_key(key, options, _MISSPELT):
                raise DataError(
                    f"{quoted(path)}: unknown key {quoted(key)}; the nearest known key is '{meant}'"
                )
            warn(f"{quoted(path)}: the key {quoted(key)} is unknown, and ignored")
    before = {name: os.environ[name] for name in _SETTABLE if name in os.environ}
    try:
        os.environ.update({name: variables[name] for name in _SETTABLE if name in variables})
        yield
    finally:
        for name in _SETTABLE:
            os.environ.pop(name, None)
        os.environ.update(before)
