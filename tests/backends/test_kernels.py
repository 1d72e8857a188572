"""Every registered fast kernel runs, and gives what the operator's function in `ops/` gives."""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import pytest
from agreement import assert_same
from backends.spying import kernels_traced
from builder import Builder

from jaxrt.backends.dispatch import COMPUTED_ONCE, FAST_KERNELS
from jaxrt.runtime.evaluation import evaluate
from jaxrt.runtime.evaluator import numerics
from jaxrt.runtime.frame import Freedom, Hook
from jaxrt.runtime.model import executable_of
from jaxrt.runtime.passes.speed import optimize


class Case(NamedTuple):
    """An input is an array for a constant, or the shape of a random input of the model."""

    label: str
    inputs: list
    table: str | None = None
    options: dict | None = None
    inference: bool = True


def window(down, across=None, **more):
    return {"stride_h": down, "stride_w": across or down, "fused_activation_function": "RELU", **more}


def conv(image, filters, stride=1, inference=True, **more):
    inputs = [image, filters, filters[:1]]
    return Case("CONV_2D", inputs, "Conv2DOptions", window(stride, **more), inference)


def depthwise(image, filters, inference=True, **more):
    inputs = [image, filters, filters[3:]]
    return Case("DEPTHWISE_CONV_2D", inputs, "DepthwiseConv2DOptions", window(2, 1, **more), inference)


THIN = (2, 19, 17, 8)  # enough values, in few enough channels, for work on rows
MARGINS = np.int32([[0, 0], [2, 1], [0, 3], [0, 0]])
CASES = {
    ("cpu", "unrolled"): [conv((1, 13, 10, 3), (8, 3, 3, 3), 2), conv((1, 9, 9, 12), (16, 1, 1, 12))],
    ("cpu", "pointwise"): [conv((2, 20, 15, 6), (7, 1, 1, 6))],
    ("cpu", "pointwise_as_stored"): [conv((2, 5, 4, 6), (7, 1, 1, 6), inference=False)],
    ("cpu", "direct"): [
        conv((1, 7, 8, 6), (4, 3, 2, 3), dilation_h_factor=2),
        conv((1, 8, 8, 12), (32, 3, 3, 12), inference=False),
    ],
    ("cpu", "by_patches"): [conv((2, 7, 6, 16), (5, 3, 2, 16), 2, inference=False)],
    ("cpu", "winograd"): [conv((1, 9, 6, 32), (40, 3, 3, 32), padding="VALID")],
    ("cpu", "guarded_winograd"): [conv((1, 24, 22, 64), (64, 3, 3, 64))],
    ("cpu", "depthwise"): [
        depthwise(THIN, (1, 3, 2, 16), dilation_w_factor=2),
        depthwise((1, 6, 5, 3), (1, 3, 3, 3), inference=False, padding="VALID"),
    ],
    ("cpu", "transposed_in_blocks"): [
        Case(
            "TRANSPOSE_CONV",
            [np.int32([1, 8, 15, 6]), (6, 2, 3, 3), (1, 4, 5, 3), (6,)],
            "TransposeConvOptions",
            window(2, 3),
        )
    ],
    ("cpu", "small_max_pool"): [
        Case("MAX_POOL_2D", [THIN], "Pool2DOptions", window(2, filter_height=3, filter_width=2))
    ],
    ("cpu", "resize_by_whole_factors"): [
        Case(
            "RESIZE_BILINEAR",
            [(1, 3, 4, 8), np.int32([6, 12])],
            "ResizeBilinearOptions",
            {"half_pixel_centers": True},
        )
    ],
    ("cpu", "image_padding"): [
        Case("PAD", [THIN, MARGINS]),
        Case("PADV2", [THIN, MARGINS, np.float32([-7])]),
    ],
    ("cpu", "elementwise"): [
        *(Case(label, [THIN, (8,)]) for label in ("ADD", "MUL", "DIV", "MAXIMUM", "MINIMUM", "PRELU")),
        *(
            Case(label, [THIN])
            for label in ("RELU", "RELU6", "LOGISTIC", "TANH", "GELU", "HARD_SWISH", "ELU")
        ),
        Case("LEAKY_RELU", [THIN], "LeakyReluOptions", {"alpha": 0.3}),
        Case("SUB", [(17, 1), THIN], "SubOptions", {"fused_activation_function": "TANH"}),  # applied once
    ],
}
REGISTERED = sorted(
    (platform, kernel.function.__name__, label)
    for (label, platform), kernels in FAST_KERNELS.items()
    for kernel in kernels
)


def lowered(program, arguments, inputs):
    with numerics(program):
        return jax.jit(partial(evaluate, program, Hook())).lower(arguments, inputs, {})


@pytest.mark.parametrize(("platform", "name", "label"), REGISTERED)
def test_a_fast_kernel_runs_and_agrees_with_the_reference(platform, name, label, monkeypatch):
    cases = [case for case in CASES.get((platform, name), ()) if case.label == label]
    assert cases, "a fast kernel needs a case for each of its operators"
    traced, rng = kernels_traced(monkeypatch), np.random.default_rng(0)
    monkeypatch.setitem(COMPUTED_ONCE, platform, ())  # so that only the kernel can change the program
    for case in cases:
        b = Builder()
        operands = [b.input(x) if isinstance(x, tuple) else x for x in case.inputs]
        model = b.model(b.op(label, operands, case.table, out=b.tensor(), **case.options or {}))
        inputs = [rng.normal(size=tensor.shape).astype(np.float32) for tensor in model.inputs]
        executable = executable_of(model)
        arguments = executable.arguments(model.params)
        freedom = Freedom.GUARD if "guarded" in name else Freedom.ASSUME_FINITE
        program = optimize(executable.program, platform, freedom, inference=case.inference)

        traced.clear()
        fast, reference = (lowered(each, arguments, inputs) for each in (program, executable.program))
        assert traced == [name]
        assert fast.as_text() != reference.as_text(), "for these shapes it fell back on the reference"
        (found,) = fast.compile(program.compile_options)(arguments, inputs, {}).outputs
        (expected,) = reference.compile()(arguments, inputs, {}).outputs
        assert np.ptp(expected) > 0
        assert_same(found, expected, 1e-3 if "winograd" in name else 1e-5)


def test_no_case_is_left_without_its_kernel():
    assert {(*key, case.label) for key, cases in CASES.items() for case in cases} <= set(REGISTERED)
