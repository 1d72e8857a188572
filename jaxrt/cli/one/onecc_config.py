"""Turn onecc's INI file into the steps to run, and refuse those that jaxrt lacks."""

from ...errors import DataError, UnsupportedError, quoted, warn
from ...io.text import excerpt
from .driver import Step
from .ini import BOOLEANS, Ini
from .one_optimize import group_file

TOOLS = ("one-import-tflite", "one-optimize", "one-quantize", "one-pack")
"""In the order in which they run."""
_BACK_END_TOOLS = ("one-codegen", "one-profile", "one-partition", "one-infer")


def is_lacking(tool: str) -> bool:
    return tool not in TOOLS and (tool in _BACK_END_TOOLS or tool.startswith("one-import-"))


def refuse(tools: list[str], remedy: str) -> None:
    if tools:
        raise UnsupportedError(
            f"jaxrt has no {excerpt(', '.join(tools))}, so nothing was run. "
            f"It has {', '.join(TOOLS)}. {remedy}"
        )


def configured_steps(path: str, group: str | None = None) -> list[Step]:
    """`group` is the name after -O, which replaces the file's `include`."""
    ini = Ini(path)
    enabled = _enabled_tools(ini)
    refuse([*filter(is_lacking, enabled)], f"Set that step to False in {quoted(path)}, and run it with ONE.")
    ini.warn_of_ignored_variables()
    steps: list[Step] = []
    for tool in (tool for tool in TOOLS if tool in enabled):
        if tool not in ini:
            raise DataError(f"{quoted(path)} enables {tool}, but has no section [{tool}]")
        name = (group or _included_group(ini)) if tool == "one-optimize" else None
        steps.append((tool, ["--config", path, *(["-O", name] if name else [])]))
    if not steps:
        warn(f"{quoted(path)} enables no step. Write, for example, one-optimize=True under [onecc].")
    return steps


def _enabled_tools(ini: Ini) -> list[str]:
    sections = [name for name in ("onecc", "one-build") if name in ini]
    if not sections:
        raise DataError(f"[onecc] section is required in configuration file {quoted(ini.path)}")
    if sections == ["one-build"]:
        warn(f"{quoted(ini.path)}: [one-build] is an old name for [onecc]")
    enabled = []
    for key, value in (pair for section in sections for pair in ini.section(section).items()):
        if key in TOOLS or is_lacking(key):
            if value.lower() not in BOOLEANS:
                raise DataError(
                    f"{quoted(ini.path)}: {quoted(key)} is {excerpt(value)}, expected True or False"
                )
            enabled += [key] * BOOLEANS[value.lower()]
        elif key != "include" and key not in ini.defaults:
            warn(f"{quoted(ini.path)}: {excerpt(key)} is no step of onecc, and is ignored")
    return enabled


def _included_group(ini: Ini) -> str | None:
    words = ini.section("onecc").get("include", "").split() if "onecc" in ini else []
    last = next((word for word in reversed(words) if word.startswith("O")), None)
    if ignored := [word for word in words if word != last]:
        warn(
            f"{quoted(ini.path)}: as in ONE, include takes only the last name that starts with O, so "
            f"{excerpt(' '.join(ignored))} is ignored"
        )
    if last:
        group_file(last[1:])
    return last and last[1:]
