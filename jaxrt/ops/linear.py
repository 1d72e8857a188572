"""Matrix products. Their precision is that of the context, which the runtime sets."""

from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..errors import ModelError, UnsupportedError
from .arithmetic import guard_product
from .core.node import Node
from .core.registry import operator

Matrix = TypeVar("Matrix", Array, np.ndarray)


def add_bias(y: Array, bias: Array | None) -> Array:
    if bias is None or bias.size == 0:
        return y
    if bias.size != y.shape[-1]:
        raise ModelError(f"its bias has shape {list(bias.shape)}, expected [{y.shape[-1]}]")
    return y + lax.expand_dims(bias.reshape(-1), range(y.ndim - 1))


def project(x: Array, weights: Array, bias: Array | None = None) -> Array:
    """Map the last axis of `x` through weights of shape [out, in]."""
    return add_bias(lax.dot_general(x, weights, (((x.ndim - 1,), (1,)), ((), ()))), bias)


def unshuffled(weights: Matrix) -> Matrix:
    """SHUFFLED16x1FLOAT32 weights as plain [out, in] rows."""
    rows, columns = weights.shape
    if rows % 16:
        raise ModelError(f"its shuffled weights have {rows} rows, expected a multiple of 16")
    return weights.reshape(rows // 16, columns, 16).transpose(0, 2, 1).reshape(rows, columns)


def _unshuffled_bytes(weights: Array, node: Node) -> Array:
    """SHUFFLED4x16INT8 holds blocks of 4 by 16 with each sign bit flipped. It arrives dequantized."""
    stored = node.graph.subgraphs[node.subgraph].tensors[node.operator.inputs[1]]
    (rows, columns), table = weights.shape, stored.quantization
    if stored.dtype != np.uint8 or not table or table.zero_point != (128,) or rows % 4 or columns % 16:
        raise ModelError(
            f"its SHUFFLED4x16INT8 weights are {stored.describe()}, "
            "expected uint8 with a zero point of 128, in whole blocks of 4 by 16"
        )
    weights = weights + jnp.where(weights < 0, 128, -128).astype(weights.dtype) * table.scale[0]
    return weights.reshape(rows // 4, columns // 16, 4, 16).swapaxes(1, 2).reshape(rows, columns)


@operator("FULLY_CONNECTED", weights=(1, 2))
def fully_connected(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    *,
    node: Node,
    keep_num_dims: bool = False,
    weights_format: str = "DEFAULT",
) -> Array | tuple[Array, ...]:
    if weights.ndim != 2:
        raise ModelError(f"its weights have shape {list(weights.shape)}, expected rank 2")
    rows = x if keep_num_dims else x.reshape(-1, weights.shape[1])
    if weights_format == "SHUFFLED4x16INT8":
        # The second output is a workspace of the input's size, which nothing reads.
        return (project(rows, _unshuffled_bytes(weights, node), bias), x)[: len(node.outputs)]
    if weights_format == "SHUFFLED16x1FLOAT32":
        weights = unshuffled(weights)
    elif weights_format != "DEFAULT":
        raise UnsupportedError(f"weights format {weights_format} is not in the schema")
    return project(rows, weights, bias)


@operator("BATCH_MATMUL", weights=(0, 1))
def batch_matmul(a: Array, b: Array, *, adjoint_lhs: bool = False, adjoint_rhs: bool = False) -> Array:
    """The leading axes broadcast."""
    if min(a.ndim, b.ndim) < 2:
        raise ModelError(f"its operands have ranks {a.ndim} and {b.ndim}, expected at least 2")
    # Sums of plain 8- or 16-bit integers need more room than their terms.
    narrow = jnp.issubdtype(a.dtype, jnp.integer) and a.dtype.itemsize < 4
    a, b = a.mT.conj() if adjoint_lhs else a, b.mT.conj() if adjoint_rhs else b
    return guard_product(jnp.matmul(a, b, preferred_element_type=jnp.int32 if narrow else None))


@operator("CUSTOM:BatchMatMulV2", weights=(0, 1))
def batch_matmul_v2(a: Array, b: Array, *, adj_x: bool = False, adj_y: bool = False) -> Array:
    return batch_matmul(a, b, adjoint_lhs=adj_x, adjoint_rhs=adj_y)


@operator("CUSTOM:MatMul", weights=(0, 1))
def matmul(a: Array, b: Array, *, transpose_a: bool = False, transpose_b: bool = False) -> Array:
    return batch_matmul(a.mT if transpose_a else a, b.mT if transpose_b else b)


@operator("CUSTOM:Einsum", weights=(0, 1))
def einsum(*operands: Array, equation: str) -> Array:
    return guard_product(jnp.einsum(equation, *operands))
