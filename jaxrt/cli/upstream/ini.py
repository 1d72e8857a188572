"""The configuration files of ONE's drivers."""

import configparser

from ...errors import DataError, printable, quoted
from ...mixups import explain

ENVIRONMENT = "Environment"
_MOST_BYTES = 1 << 20
_SHOWN = 200  # characters of what the parser says, which may quote any amount of the file


def read_ini(path: str, section: str) -> tuple[dict[str, str], dict[str, str], set[str]]:
    """The keys of `section`, the environment variables, and the keys that come from [DEFAULT]."""
    parser = configparser.ConfigParser(inline_comment_prefixes=("#", ";"))
    parser.optionxform = str  # type: ignore[assignment, method-assign]
    try:
        parser.read_string(_text(path), "the file")
        if section not in parser:
            raise ValueError(f"it has no section [{section}]")
        variables = dict(parser[ENVIRONMENT]) if ENVIRONMENT in parser else {}
        return dict(parser[section]), variables, set(parser.defaults())
    except (OSError, ValueError, configparser.Error) as error:
        problem = explain(path, "an INI file") or _problem(error, section)
        raise DataError(f"cannot read the configuration {quoted(path)}: {problem}") from error


def _text(path: str) -> str:
    with open(path, "rb") as file:
        raw = file.read(_MOST_BYTES + 1)
    if b"\0" in raw:
        raise ValueError("it is binary, or UTF-16. Save it as UTF-8 text.")
    if len(raw) > _MOST_BYTES:
        raise ValueError(f"it has over {_MOST_BYTES:,} bytes, which no configuration needs")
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
