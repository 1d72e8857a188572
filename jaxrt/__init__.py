"""A JAX reference runtime and calibrator for Circle and TFLite models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import DataError, JaxrtError, JaxrtWarning, ModelError, UnsupportedError

if TYPE_CHECKING:
    from . import plot as plot
    from .analysis.comparison import compare as compare
    from .calibration.calibrate import calibrate as calibrate
    from .calibration.embedding import embed as embed
    from .calibration.ranges import Ranges as Ranges
    from .data.options import DataOptions as DataOptions
    from .limits import set_limits as set_limits
    from .ops.registry import custom_operator as custom_operator
    from .runtime.model import Model as Model
    from .runtime.model import load as load
    from .tuning.flow import quantize as quantize
    from .tuning.mixed.flow import mix_precision as mix_precision
    from .tuning.twin import Twin as Twin

# Loaded on first use, so that importing jaxrt, and `jaxrt --help`, need no JAX.
_MODULE_OF = {
    "DataOptions": "data.options",
    "Model": "runtime.model",
    "Ranges": "calibration.ranges",
    "Twin": "tuning.twin",
    "calibrate": "calibration.calibrate",
    "compare": "analysis.comparison",
    "embed": "calibration.embedding",
    "quantize": "tuning.flow",
    "custom_operator": "ops.registry",
    "load": "runtime.model",
    "mix_precision": "tuning.mixed.flow",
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
