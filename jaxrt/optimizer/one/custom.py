"""Replace TensorFlow's operators that a converter left as custom ones with builtin operators."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...circle import custom_options
from ...graph import TensorType
from ...graph.edit import driver
from ...graph.edit.draft import Draft, Op, computed
from ...graph.edit.driver import Rule
from ...graph.edit.patterns import either_way
from ...ops.core.windows import Window
from ..building import become_reshape, folded, indices, reshaped, transposed
from ..matching import data, is_constant
from ..shapes import rank, static_shape
from .building import builtin, fixed, step


def _custom(code: str, inputs: int) -> Callable[[Callable[[Op, Draft], bool]], Rule]:
    """A rule for the custom operator of this name, if it has that many inputs."""

    def make(rewrite: Callable[[Op, Draft], bool]) -> Rule:
        def guarded(op: Op, draft: Draft) -> bool:
            return op.operator.custom_code == code and len(op.sources) == inputs and rewrite(op, draft)

        return replace(driver.rule("CUSTOM")(rewrite), rewrite=guarded)

    return make


@_custom("AddV2", 2)
def resolve_add(op: Op, draft: Draft) -> bool:
    """ADD broadcasts, so an operand needs no BroadcastTo to the other's shape."""
    inputs = op.sources
    for wide, other in either_way(op):
        is_broadcast = wide.producer and wide.producer.operator.label in (
            "BROADCAST_TO",
            "CUSTOM:BroadcastTo",
        )
        if wide.producer and is_broadcast and static_shape(wide) == static_shape(other) is not None:
            inputs = [wide.producer.sources[0], other]
    op.become(builtin("ADD"), inputs)
    return True


@_custom("BatchMatMulV2", 2)
def resolve_batch_matmul(op: Op, draft: Draft) -> bool:
    options = custom_options(op.operator)
    left, right = (bool(options.get(name)) for name in ("adj_x", "adj_y"))
    op.become(builtin("BATCH_MATMUL", adjoint_lhs=left, adjoint_rhs=right), op.inputs)
    return True


@_custom("MatMul", 2)
def resolve_matmul(op: Op, draft: Draft) -> bool:
    (x, weights), options = op.sources, custom_options(op.operator)
    if not (x.is_float and rank(x) == rank(weights) == 2):
        return False
    if not options.get("transpose_b"):
        weights = folded(weights, data(weights).T) if weights.is_constant else transposed(weights, (1, 0))
    x = transposed(x, (1, 0)) if options.get("transpose_a") else x
    op.become(builtin("FULLY_CONNECTED"), [x, weights, None])
    return True


@_custom("SplitV", 3)
def resolve_split_v(op: Op, draft: Draft) -> bool:
    x, sizes, axis = op.sources
    if not (is_constant(sizes) and is_constant(axis)):
        return False
    settings = [indices(value, "int32", data(value)) for value in (sizes, axis)]
    op.become(builtin("SPLIT_V", num_splits=len(op.outputs)), [x, *settings])
    return True


@_custom("BroadcastTo", 2)
def resolve_broadcast_to(op: Op, draft: Draft) -> bool:
    op.become(replace(builtin("BROADCAST_TO"), version=2), op.inputs)  # TFLite has no version 1
    return True


@_custom("MaxPoolWithArgmax", 1)
def resolve_max_pool_with_argmax(op: Op, draft: Draft) -> bool:
    """A MAX_POOL_2D for the values. For their places: gather each window, and look up its ARG_MAX."""
    x, options = op.sources[0], custom_options(op.operator)
    shape, size, strides = static_shape(x), options.get("ksize", ()), options.get("strides", ())
    if not (x.is_float and shape and len(shape) == len(size) == len(strides) == 4 and len(op.outputs) == 2):
        return False
    if {*size[::3], *strides[::3]} != {1}:
        return False
    (batch, height, width, channels), (values, places) = shape, op.outputs
    window = Window(tuple(size[1:3]), options.get("padding", ""), tuple(strides[1:3]))
    # A cell in the padding stands for the nearest one inside, which its window holds anyway.
    rows, columns = (
        np.clip(starts[:, None] + np.arange(span), 0, limit - 1)
        for starts, span, limit in zip(window.starts(shape), window.size, (height, width), strict=True)
    )
    cells = (rows[:, None, :, None] * width + columns[None, :, None, :]).ravel()
    count, area = len(rows) * len(columns), size[1] * size[2]

    flat = reshaped(x, fixed(batch, height * width, channels))
    gathered = fixed(batch, cells.size, channels)
    windows = step("GATHER", [flat, indices(places, "cells", cells)], values, "/windows", gathered, axis=1)
    windows = reshaped(windows, fixed(batch, count, area, channels))
    like, axes = places.copy(type=TensorType.INT32), fixed(batch, count, channels)
    best = step("ARG_MAX", [windows, indices(places, "axis", 2)], like, "/best", axes, output_type=like.type)
    best = step("ADD", [best, indices(places, "starts", np.arange(count)[:, None] * area)], best, "/entry")
    found = step("GATHER", [indices(places, "table", cells * channels), best], like, "/cell", axes)
    image = np.arange(batch) * height * width * channels * bool(options.get("include_batch_in_index"))
    offsets = indices(places, "offsets", image[:, None, None] + np.arange(channels))
    found = step("ADD", [found, offsets], like, "/flat", axes)
    if places.type is not like.type:
        found = step(
            "CAST", [found], places, "/cast", axes, in_data_type=like.type, out_data_type=places.type
        )

    pool = builtin(
        "MAX_POOL_2D",
        padding=window.padding,
        filter_height=size[1],
        filter_width=size[2],
        stride_h=strides[1],
        stride_w=strides[2],
    )
    result = places.copy(shape=(batch, len(rows), len(columns), channels), shape_signature=None)
    become_reshape(Op(op.operator, [], [result], op.origin), found)
    draft.redirect({values: computed(values.copy(), pool, [x]), places: result})
    return True
