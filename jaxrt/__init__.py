"""A JAX reference runtime and calibrator for Circle and TFLite models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import DataError, JaxrtError, JaxrtWarning, ModelError, UnsupportedError

if TYPE_CHECKING:
    from . import plot as plot
    from .accuracy.twin.model import Twin as Twin
    from .data.options import DataOptions as DataOptions
    from .limits import set_limits as set_limits
    from .ops.core.registry import custom_operator as custom_operator
    from .pipelines.calibrate import calibrate as calibrate
    from .pipelines.compare import compare as compare
    from .pipelines.embed import embed as embed
    from .pipelines.evaluate import evaluate as evaluate
    from .pipelines.generate import generate as generate
    from .pipelines.mix import mix_precision as mix_precision
    from .pipelines.optimize import optimize as optimize
    from .pipelines.quantize import quantize as quantize
    from .ranges.ranges import Ranges as Ranges
    from .runtime.model import Model as Model
    from .runtime.model import from_torch as from_torch
    from .runtime.model import load as load

# Loaded on first use, so that importing jaxrt, and `jaxrt --help`, need no JAX.
_MODULE_OF = {
    "DataOptions": "data.options",
    "Model": "runtime.model",
    "Ranges": "ranges.ranges",
    "Twin": "accuracy.twin.model",
    "calibrate": "pipelines.calibrate",
    "compare": "pipelines.compare",
    "embed": "pipelines.embed",
    "evaluate": "pipelines.evaluate",
    "generate": "pipelines.generate",
    "optimize": "pipelines.optimize",
    "quantize": "pipelines.quantize",
    "custom_operator": "ops.core.registry",
    "from_torch": "runtime.model",
    "load": "runtime.model",
    "mix_precision": "pipelines.mix",
    "set_limits": "limits",
}

__all__ = ["DataError", "JaxrtError", "JaxrtWarning", "ModelError", "UnsupportedError", "plot"]
__all__ += list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name == "plot":
        return import_module(".plot", __name__)
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'jaxrt' has no attribute {name!r}")
    return getattr(import_module(f".{_MODULE_OF[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted(__all__)
