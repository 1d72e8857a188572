"""Stand in for ONE's onecc: run the tools that a configuration or a workflow enables, or one by name."""

import click

from ...errors import DataError, quoted
from .conventions import VERBOSE
from .driver import PLANNED, driver_errors, run_tool, version_option
from .one_optimize import group_file
from .onecc_config import TOOLS, configured_steps, is_lacking, refuse
from .onecc_workflow import workflow_steps

_UNUSED = "For steps that jaxrt lacks; changes nothing."


@click.command("onecc", context_settings={"allow_interspersed_args": False})
@click.option("-C", "--config", metavar="FILE", help="An INI file that enables steps in [onecc].")
@click.option("-W", "--workflow", metavar="FILE", help="A JSON file of workflows.")
@click.option("-O", "group", metavar="NAME", help="With -C: the group of passes for one-optimize, as in -O1.")
@click.option("-b", "--backend", expose_value=False, help=_UNUSED)
@click.option("-T", "--target", expose_value=False, help=_UNUSED)
@click.option("-V", "--verbose", is_flag=True, expose_value=False, help=VERBOSE.help)
@version_option("onecc")
@click.argument("words", nargs=-1, metavar="[import tflite|optimize|quantize|pack ARGS]")
def command(config: str | None, workflow: str | None, group: str | None, words: tuple[str, ...]) -> int:
    """Import, optimize, quantize and pack a model, with ONE's flags."""
    if bool(words) == bool(config or workflow) or (words and group):
        raise click.UsageError("give either -C/--config, -W/--workflow, or a tool followed by its arguments")
    if group is not None:
        try:
            group_file(group)
        except DataError as error:
            raise click.UsageError(f"Invalid optimization option: {error}") from error
    with driver_errors("onecc"):
        if words:
            return _run_named_tool(words)
        for tool, arguments in configured_steps(config, group) if config else workflow_steps(workflow or ""):
            if status := run_tool(tool, arguments, PLANNED):
                return status
    return 0


def _run_named_tool(words: tuple[str, ...]) -> int:
    count = 2 if words[0] == "import" and words[1:] and words[1].isalpha() else 1
    tool = "-".join(["one", *words[:count]])
    refuse([tool] * is_lacking(tool), "Run that step with ONE.")
    if tool not in TOOLS:
        found = quoted(" ".join(words[:count]))
        raise click.UsageError(f"the tool is {found}, expected import tflite, optimize, quantize or pack")
    return run_tool(tool, words[count:])
