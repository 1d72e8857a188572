"""Load the schema's generated modules one at a time, as they are needed: `circle.Tensor` is such a module.

`from circle_schema import circle` gives the same, but loads all 200 at once, which takes longer than
parsing most models. So does importing any one of them. These copies stay out of `sys.modules`.
"""

import builtins
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_TOP, _VERSION = "circle_schema", "v0_10"
_PACKAGE = f"{_TOP}.{_VERSION}.circle"
_INSTALLED = find_spec(_TOP)
if _INSTALLED is None or _INSTALLED.origin is None:
    raise ModuleNotFoundError(f"No module named {_TOP!r}", name=_TOP)
_FOLDER = str(Path(_INSTALLED.origin).parent / _VERSION / "circle")


class _Package:
    def __getattr__(self, name: str) -> Any:
        spec = PathFinder.find_spec(f"{_PACKAGE}.{name}", [_FOLDER]) if name[:1].isupper() else None
        if spec is None or spec.loader is None:
            raise AttributeError(f"the schema has no {name!r}")
        module = module_from_spec(spec)
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        spec.loader.exec_module(module)
        return vars(self).setdefault(name, module)


def _import(name: str, scope: Any = None, local: Any = None, names: Any = (), level: int = 0) -> Any:
    """What an import statement does in those modules. One of another of them waits for its first use."""
    package, _, module = name.rpartition(".")
    if package != _PACKAGE:
        return builtins.__import__(name, scope, local, names, level)
    return getattr(circle, module) if names else SimpleNamespace(**{_VERSION: SimpleNamespace(circle=circle)})


circle: Any = _Package()
