"""The configuration files of ONE's drivers."""

import configparser
from collections import UserDict
from typing import Any

from ...errors import DataError, printable, quoted, warn
from ...io.file_kinds import explain

ENVIRONMENT = "Environment"
_MOST_BYTES = 1 << 20
_SHOWN = 200  # characters of what the parser says, which may quote any amount of the file
_LONGEST_LINE = 8192  # The parser's time grows with the square of a line's length.
# Other variables would let a file load libraries (PJRT_NAMES_AND_LIBRARY_PATHS), write anywhere (XLA_FLAGS)
# or lift the limits. ONE's own, such as LUCI_LOG, mean nothing to jaxrt.
_SETTABLE = ("CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS")


class _Interpolation(configparser.BasicInterpolation):
    """Ten keys that each name the next ten times would expand to gigabytes."""

    spent = 0

    def before_get(self, parser: Any, section: str, option: str, value: str, defaults: Any) -> str:
        interpolation = self

        class Counted(UserDict[str, str]):
            def __getitem__(self, key: str) -> str:
                interpolation.spent += len(defaults[key]) + 16
                if interpolation.spent > _MOST_BYTES:
                    raise ValueError(f"its %(...)s references expand to over {_MOST_BYTES:,} characters")
                return str(defaults[key])

        return super().before_get(parser, section, option, value, Counted())


def read_ini(path: str, section: str) -> tuple[dict[str, str], dict[str, str], set[str]]:
    """The keys of `section`, the environment variables, and the keys that come from [DEFAULT]."""
    parser = configparser.ConfigParser(inline_comment_prefixes=("#", ";"), interpolation=_Interpolation())
    parser.optionxform = str  # type: ignore[assignment, method-assign]
    try:
        parser.read_string(_text(path), "the file")
        if section not in parser:
            raise ValueError(f"it has no section [{section}]")
        variables = dict(parser[ENVIRONMENT]) if ENVIRONMENT in parser else {}
        keys = dict(parser[section])
    except (OSError, ValueError, configparser.Error) as error:
        problem = explain(path, "an INI file") or _problem(error, section)
        raise DataError(f"cannot read the configuration {quoted(path)}: {problem}") from error
    if others := sorted(variables.keys() - {*_SETTABLE, *parser.defaults()}):
        warn(
            f"{quoted(path)}: [{ENVIRONMENT}] sets only {' and '.join(_SETTABLE)}, so "
            f"{quoted(', '.join(others)[:_SHOWN])} is ignored. Set it in the shell if jaxrt should see it."
        )
    return keys, {name: variables[name] for name in _SETTABLE if name in variables}, set(parser.defaults())


def _text(path: str) -> str:
    with open(path, "rb") as file:
        raw = file.read(_MOST_BYTES + 1)
    if b"\0" in raw:
        raise ValueError("it is binary, or UTF-16. Save it as UTF-8 text.")
    if len(raw) > _MOST_BYTES:
        raise ValueError(f"it has over {_MOST_BYTES:,} bytes, which no configuration needs")
    if max(map(len, raw.splitlines()), default=0) > _LONGEST_LINE:
        raise ValueError(f"it has a line of over {_LONGEST_LINE:,} bytes")
    return raw.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")


def _problem(error: Exception, section: str) -> str:
    match error:
        case OSError():
            return error.strerror or str(error)
        case UnicodeDecodeError():
            return f"byte {error.start} is not UTF-8. Save it as UTF-8 text."
        case configparser.MissingSectionHeaderError():
            return f"line {error.lineno} is in no section, expected a heading such as [{section}] before it"
        case configparser.ParsingError():
            return f"line {error.errors[0][0]} is neither key=value nor a [section]. Is the file cut short?"
        case configparser.InterpolationError():
            return (
                f"the value of {quoted(error.option[:_SHOWN])} has a % that leads nowhere. Write %% for one."
            )
    return printable(str(error))[:_SHOWN]
