"""Choose how an operator runs from the types of its tensors."""

from ..errors import UnsupportedError
from .binding import Call, plain_call
from .node import Node
from .quantized.via_float import is_real, via_float
from .registry import KERNELS


def bind(node: Node) -> Call:
    """An UnsupportedError's message completes the operator's label in a list: "ADD on string tensors"."""
    kernel = KERNELS.get(node.operator.label)
    if kernel is None:
        raise UnsupportedError("")
    tensors = [tensor for tensor in (*node.inputs, *node.outputs) if tensor is not None]
    for tensor in tensors:
        if not tensor.type.is_numeric:
            raise UnsupportedError(f"on {tensor.type} tensors")
        if tensor.compression:
            raise UnsupportedError("on compressed tensors")
    if not any(map(is_real, tensors)) or node.operator.kind == "DENSIFY":
        return plain_call(kernel, node)
    return via_float(kernel, node)
