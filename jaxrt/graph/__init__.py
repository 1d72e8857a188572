"""A model as frozen records. NumPy only: nothing here knows flatbuffers or JAX."""

from .records import Graph, Metadata, Operator, OperatorCode, Signature, Subgraph
from .tensor import Quantization, Tensor, Usage
from .types import TensorType
from .validation import validate

__all__ = [
    "Graph",
    "Metadata",
    "Operator",
    "OperatorCode",
    "Quantization",
    "Signature",
    "Subgraph",
    "Tensor",
    "TensorType",
    "Usage",
    "validate",
]
