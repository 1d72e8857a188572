"""Turn onecc's JSON file of workflows into the steps to run."""

import json
from graphlib import CycleError, TopologicalSorter
from typing import Any

import click

from ...errors import DataError, quoted, warn
from ...io.file_kinds import explain
from ...io.text import excerpt, read_text
from .driver import Step, command_of
from .onecc_config import TOOLS, configured_steps, refuse

_TYPE_NAMES: dict[type, str] = {dict: "an object", list: "a list of names", str: "a string"}


def workflow_steps(path: str) -> list[Step]:
    try:
        if (text := read_text(path)) is None:
            raise DataError("it is binary, expected text")
        content = json.loads(text)
    except (OSError, ValueError, RecursionError, DataError) as error:
        problem = explain(path, "a JSON workflow") or getattr(error, "strerror", None) or error
        raise DataError(f"cannot read the workflow file {quoted(path)}: {problem}") from error
    names = _field(content, "workflows", list, quoted(path))
    workflows = {name: _field(content, name, dict, quoted(path)) for name in names}
    return [
        step for name in _in_order(workflows, path) for step in _steps(workflows[name], _place(name, path))
    ]


def _place(name: str, path: str) -> str:
    return f"workflow {excerpt(name)} of {quoted(path)}"


def _field(owner: Any, key: str, kind: type, where: str) -> Any:
    value = owner.get(key) if isinstance(owner, dict) else None
    if not isinstance(value, kind) or (
        isinstance(value, list) and not all(isinstance(x, str) for x in value)
    ):
        raise DataError(f"{where} should have the key {excerpt(key)} with {_TYPE_NAMES[kind]}")
    return value


def _in_order(workflows: dict[str, Any], path: str) -> list[str]:
    """As listed, unless `run-after` says otherwise."""
    sorter = TopologicalSorter(dict.fromkeys(workflows, ()))
    for name in (name for name in workflows if "run-after" in workflows[name]):
        for earlier in _field(workflows[name], "run-after", list, _place(name, path)):
            if earlier not in workflows:
                raise DataError(
                    f"{_place(name, path)} runs after {excerpt(earlier)}, which is not in 'workflows'"
                )
            sorter.add(name, earlier)
    try:
        return list(sorter.static_order())
    except CycleError as error:
        cycle = excerpt(" -> ".join(error.args[1]))
        raise DataError(f"the workflows of {quoted(path)} wait for each other in a cycle: {cycle}") from None


def _steps(workflow: dict[str, Any], where: str) -> list[Step]:
    if ("steps" in workflow) == ("cfg-reference" in workflow):
        raise DataError(f"{where} should have either 'steps' or 'cfg-reference'")
    if "cfg-reference" in workflow:
        return configured_steps(_field(workflow["cfg-reference"], "path", str, f"'cfg-reference' in {where}"))
    steps = []
    for name in _field(workflow, "steps", list, where):
        step, place = _field(workflow, name, dict, where), f"step {excerpt(name)} in {where}"
        tool = _field(step, "one-cmd", str, place)
        refuse([tool] * (tool not in TOOLS), f"Remove {place}, and run it with ONE.")
        steps.append((tool, _words(tool, _field(step, "commands", dict, place), place)))
    return steps


def _words(tool: str, commands: dict[str, Any], where: str) -> list[str]:
    options = [p for p in command_of(tool).params if isinstance(p, click.Option) and p.name != "version"]
    known = {spelling: option for option in options for spelling in option.opts}
    words = []
    for key, value in commands.items():
        option = known.get(f"--{key}")
        if not option and tool == "one-optimize":
            warn(f"{where}: the key {excerpt(key)} is unknown, and ignored")
        elif not option:
            raise click.UsageError(f"{where}: {tool} has no option {excerpt(key)}")
        elif option.is_flag:
            words += [f"--{key}"] * (value == "True")
            if value not in ("True", "False", False):
                warn(f'{where}: as in ONE, only the string "True" turns a switch on, so {key} is off')
        elif type(value) in (str, int, float):
            words += [f"--{key}", str(value)]
        else:
            raise DataError(f"{where} should have the key {excerpt(key)} with a string")
    return words
