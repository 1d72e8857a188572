"""Stand in for ONE's one-optimize: choose circle2circle's passes from flags, a file and a group."""

import sys
from pathlib import Path

import click

from ...errors import DataError, quoted
from ...io.files import check_output
from ...io.text import excerpt
from ...optimizer.one.flags import O1, SWITCHES
from .driver import PATHS, QUIET, SHORT, Options, as_flags, driver, log_path, run_steps
from .ini import Ini

_TOOL = "one-optimize"
_VALUES = PATHS | {
    "change_outputs": "The tensors to return instead, with commas between: as many as before.",
    "O": "A group of passes. -O1 has those that keep the model's results.",
    "section": "Accepted for ONE's scripts; changes nothing.",
}
_SWITCHES = {
    **dict(sorted(SWITCHES.items())),
    "generate_profile_data": "Write the source and operator tables.",
    **QUIET,
}
_OFF = ("false", "0", "n")  # and no other word


def group_file(name: str) -> Path | None:
    """Where group O<name> is; None for the built-in O1. Like ONE, look beside the `bin` folder."""
    path = Path(sys.prefix, "optimization", f"O{name}.cfg")
    if path in path.parent.glob("O*.cfg"):
        return path
    if name != "1":
        raise DataError(
            f"there is no optimization group {quoted('O' + name)}. O1 is built in; copy any other's file "
            f"from ONE's optimization folder to {quoted(Path(sys.prefix, 'optimization'))}"
        )
    return None


def _fill(options: Options, ini: Ini, section: str) -> None:
    """A switch keeps its text, so that `False` in the file stands against a group."""
    keys = ini.section(section)
    if unknown := [key for key in keys if key not in options and key not in ini.defaults]:
        raise click.UsageError(
            f"the following arguments are unrecognized: {excerpt(' '.join(unknown))} (in {quoted(ini.path)})"
        )
    for key in (key for key in keys if key in options and not options[key]):
        options[key] = keys[key]
        if key == "generate_profile_data" or (key in SWITCHES and keys[key].lower() not in _OFF):
            ini.warn_of_switch_on(key, keys[key])


@driver(_TOOL, _VALUES, _SWITCHES, {}, SHORT | {"generate_profile_data": "-p", "section": "-S"}, _fill)
def command(options: Options, config: str | None) -> int:
    """Rewrite a model with chosen passes, with ONE's flags."""
    if options["O"] and (path := group_file(options["O"])):
        _fill(options, Ini(str(path)), _TOOL)
    elif options["O"]:
        options |= {name: options[name] or True for name in O1}
    log = log_path(options, config)
    check_output(options["output_path"], [config, options["input_path"]])
    passes = [f"--{name}" for name in SWITCHES if options[name] and str(options[name]).lower() not in _OFF]
    words = [*passes, *["--generate_profile_data"] * bool(options["generate_profile_data"])]
    words += [*as_flags(options, "change_outputs"), options["input_path"], options["output_path"]]
    return run_steps([("circle2circle", words)], log)
