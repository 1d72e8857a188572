"""Read the INI files of ONE's drivers, and apply their keys and environment variables."""

import configparser
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ...errors import DataError, quoted, warn
from ...io.file_kinds import explain
from ...io.text import excerpt, read_text
from ...quantization.settings import nearest_key

BOOLEANS = configparser.ConfigParser.BOOLEAN_STATES
_ENVIRONMENT = "Environment"
# Other variables would let a file load libraries (PJRT_NAMES_AND_LIBRARY_PATHS), write anywhere (XLA_FLAGS)
# or lift the limits. ONE's own, such as LUCI_LOG, mean nothing to jaxrt.
_SETTABLE = ("CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS")
_MISSPELT = 0.8  # the likeness to a known key


class Ini:
    """A file in the dialect of ONE's drivers: case-sensitive keys, inline comments, `%(key)s`."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._parser = configparser.ConfigParser(inline_comment_prefixes=("#", ";"))
        self._parser.optionxform = str  # type: ignore[assignment, method-assign]
        with self._reading():
            if (text := read_text(os.path.expanduser(path))) is None:
                raise DataError("it is binary, expected text")
            self._parser.read_file(io.StringIO(text, newline=None), "the file")
        self.defaults = set(self._parser.defaults())  # keys that every section has, wanted or not
        self.variables = self.section(_ENVIRONMENT) if _ENVIRONMENT in self else {}

    def __contains__(self, section: str) -> bool:
        return self._parser.has_section(section)

    def section(self, name: str) -> dict[str, str]:
        with self._reading():
            return dict(self._parser.items(name))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, DataError, configparser.Error) as error:
            said = (
                getattr(error, "strerror", None) or " ".join(str(error).split())[:200]
            )  # may quote the file
            problem = explain(self.path, "an INI file") or said
            raise DataError(f"cannot read the configuration {quoted(self.path)}: {problem}") from error

    def warn_of_ignored_variables(self) -> None:
        if others := sorted(self.variables.keys() - {*_SETTABLE, *self.defaults}):
            warn(
                f"{quoted(self.path)}: [{_ENVIRONMENT}] sets only {' and '.join(_SETTABLE)}, so "
                f"{excerpt(', '.join(others))} is ignored. Set it in the shell if jaxrt should see it."
            )

    def warn_of_switch_on(self, key: str, value: str) -> None:
        if BOOLEANS.get(value.lower()) is False:
            warn(
                f"{quoted(self.path)}: as in ONE, {key}={value} turns the switch on. Remove the line for off."
            )


def fill_options(options: dict[str, Any], ini: Ini, section: str) -> None:
    """Fill in what the command line left open. A switch is a bool, and a repeatable flag a tuple."""
    for key, value in ini.section(section).items():
        if isinstance(options.get(key), tuple):
            options[key] += (value,)
        elif options.get(key) is False:
            options[key] = bool(value)
            ini.warn_of_switch_on(key, value)
        elif key in options:
            options[key] = options[key] or value
        elif key not in ini.defaults:
            # ONE ignores any unknown key. A misspelt one would give a model with another setting than meant.
            if meant := nearest_key(key, options, _MISSPELT):
                raise DataError(
                    f"{quoted(ini.path)}: unknown key {quoted(key)}; the nearest known key is '{meant}'"
                )
            warn(f"{quoted(ini.path)}: the key {quoted(key)} is unknown, and ignored")


Fill = Callable[[dict[str, Any], Ini, str], None]


@contextmanager
def configured(
    options: dict[str, Any], path: str, section: str, fill: Fill = fill_options, *, has_warned: bool = False
) -> Iterator[None]:
    """Fill in the options, and set the file's environment variables for the block."""
    ini = Ini(path)
    fill(options, ini, section)
    if not has_warned:
        ini.warn_of_ignored_variables()
    before = {name: os.environ[name] for name in _SETTABLE if name in os.environ}
    try:
        os.environ.update({name: ini.variables[name] for name in _SETTABLE if name in ini.variables})
        yield
    finally:
        for name in _SETTABLE:
            os.environ.pop(name, None)
        os.environ.update(before)
