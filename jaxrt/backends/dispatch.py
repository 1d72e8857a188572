"""Choose an operator's fast kernel. Importing this registers those of every file under `backends/`."""

from importlib import import_module
from pkgutil import walk_packages

from .. import backends
from ..graph import TensorType, Usage
from ..graph.kinds import kinds
from ..ops.quantized.via_float import is_real
from ..ops.quantized.weighted import Layer
from .cpu import integers
from .registry import FAST_KERNELS, Context, FastKernel

_PRODUCTS = kinds("CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED")
COMPUTED_ONCE = {"cpu": _PRODUCTS | kinds("MAX_POOL_2D RESIZE_BILINEAR HARD_SWISH GELU SOFTMAX")}
"""Costly operators, of any type, that XLA would repeat in each reader that sees them in another shape."""

for _module in walk_packages(backends.__path__, f"{backends.__name__}."):
    import_module(_module.name)


def choose_kernel(node: Context, platform: str) -> FastKernel | None:
    """None leaves the operator to its function in `ops/`."""
    # Constants of other types arrive decoded, but only that function converts a computed tensor.
    computed = (t for t in (*node.inputs, *node.outputs) if t and t.usage is not Usage.CONSTANT)
    if len(node.outputs) != 1 or any(tensor.type is not TensorType.FLOAT32 for tensor in computed):
        return None
    fitting = (
        kernel for kernel in FAST_KERNELS.get((node.operator.label, platform), ()) if kernel.when(node)
    )
    return max(fitting, key=lambda kernel: kernel.priority, default=None)


def choose_integer_kernel(function: object, node: Context, platform: str) -> FastKernel | None:
    """For a step whose `function` has its scales bound. The kernel's is ready to take its place."""
    is_fast = platform == "cpu" and node.inference and not node.folds
    return integers.layer_kernel(function, node) if is_fast and isinstance(function, Layer) else None


def is_computed_once(node: Context, platform: str) -> bool:
    """XLA takes integer arithmetic for cheap, and would copy a chain of any length into each reader."""
    if platform == "cpu" and node.inference and any(map(is_real, node.outputs)):
        return not integers.is_streamed(node)
    return node.operator.kind in COMPUTED_ONCE.get(platform, ())
