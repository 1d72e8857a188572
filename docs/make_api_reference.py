"""Write api.md from the signatures and docstrings of the public names."""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import jaxrt.converters

import jaxrt
from jaxrt.accuracy.mixed.solver import MixedPrecision
from jaxrt.analysis.report.records import Layer, Output, Report
from jaxrt.analysis.report.scores import Score, Scores
from jaxrt.graph import Graph, Operator, Subgraph, Tensor

PAGE = Path(__file__).with_name("api.md")
RESULTS = (Scores, Score, Report, Output, Layer, MixedPrecision, Graph, Subgraph, Operator, Tensor)
# What serves JAX, or keeps a file's bytes as they were, is not for users.
_INTERNAL = re.compile(
    r"_(?!_call__).*|tree_.*|has_.*|.*buffer.*|code(_index)?|operator_codes|debug_metadata_index|trailer|raw"
    r"|custom_options_format|mutating_inputs|variant_tensors|callees|reachable|accepts_shape|describe"
    r"|is_quantized_activation|with_tensors|with_data|operator_counts|shard_count|data_checksum|allows_missing"
)
_INTRODUCTION = """# API reference

Every public name, with its arguments. `python docs/make_api_reference.py` writes this page from the code.
`jaxrt COMMAND --help` describes each command. Modules that are not named here are internal.
"""


def exported() -> Iterator[tuple[str, Any]]:
    for module in (jaxrt, jaxrt.plot, jaxrt.converters):
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
            if not inspect.ismodule(value := getattr(module, name)):
                yield f"{module.__name__}.{name}", value


def members(owner: type) -> Iterator[tuple[str, Any]]:
    """Public methods and properties, in the order that they are written."""
    for name in vars(owner):
        value = getattr(owner, name)
        is_method = inspect.isroutine(value) or isinstance(value, property | cached_property)
        if is_method and not _INTERNAL.fullmatch(name):
            yield name, value


def fields(owner: type) -> list[str]:
    names = [field.name for field in dataclasses.fields(owner)] if dataclasses.is_dataclass(owner) else []
    return [name for name in names if not _INTERNAL.fullmatch(name)]


def parameters(value: Any) -> list[inspect.Parameter] | None:
    """None for what users do not call: a property, an exception, a record that only jaxrt makes."""
    if not callable(value) or value in (*RESULTS, jaxrt.Ranges):
        return None
    if inspect.isclass(value) and issubclass(value, Exception):
        return None
    found = inspect.signature(value).parameters.values()
    return [p.replace(annotation=p.empty) for p in found if p.name != "self"]


def _call(name: str, value: Any) -> str:
    found = parameters(value)
    return name if found is None else f"{name}{inspect.Signature(found)}"


def _prose(value: Any) -> str:
    text = inspect.cleandoc(value.__doc__ or "")
    text = re.sub(r"(?m)^(?=\S+ {2,}\S)", "    ", text)  # aligned columns stay aligned
    return "" if re.fullmatch(r"\w+\(.*\)", text) else text  # a dataclass's default repeats its fields


def _entry(name: str, value: Any) -> Iterator[str]:
    yield f"### {name}"
    if parameters(value) is not None:
        yield f"```text\n{textwrap.fill(_call(name, value), 100, subsequent_indent='    ')}\n```"
    yield _prose(value)
    if inspect.isclass(value):
        if parameters(value) is None and (names := fields(value)):
            yield textwrap.fill(f"Fields: {', '.join(f'`{name}`' for name in names)}.", 110)
        for member, attribute in members(value):
            yield f"- `{_call(member, attribute)}`"
            yield textwrap.indent(_prose(attribute), "  ")


def page() -> str:
    parts = [_INTRODUCTION.strip(), "## Functions and classes"]
    parts += [part for name, value in exported() for part in _entry(name, value)]
    parts += ["## What they return"]
    parts += [part for record in RESULTS for part in _entry(record.__name__, record)]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
