"""Imports go one way. import-linter orders the folders, but sees neither converters/ nor circles in one."""

import ast
import tomllib
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1]


def module_name(path):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    return name if name.startswith("jaxrt") else f"jaxrt.{name}"


FILES = {module_name(path): path for top in ("jaxrt", "converters") for path in (ROOT / top).rglob("*.py")}


def imported_by(module):
    """Our own modules, also those that are imported inside a function or only for type checking."""
    package = module if FILES[module].stem == "__init__" else module.rpartition(".")[0]
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            found |= {name if (name := f"{base}.{alias.name}") in FILES else base for alias in node.names}
    return found & FILES.keys() - {module}


IMPORTS = {module: imported_by(module) for module in FILES}


def folder_of(module):
    return module.partition(".")[2].partition(".")[0]


def importers_of(folder):
    return {folder_of(module) for module in IMPORTS if folder in map(folder_of, IMPORTS[module])} - {folder}


def test_converters_lie_between_the_commands_and_the_rest():
    assert importers_of("converters") == {"cli"}
    assert importers_of("cli") == set()


def circle_in(imports):
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return " <- ".join(error.args[1])


def test_no_modules_import_each_other():
    assert not circle_in(IMPORTS)


def test_every_package_is_installed():
    """An editable install would hide one that is missing from the list."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {module_name(path.with_name("__init__.py")) for path in FILES.values()}
