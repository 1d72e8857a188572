"""Every operator's gradient: against finite differences, and at the points where one is easily NaN."""

import jax
import numpy as np
import pytest
from gradients.cases import F32, FAMILIES, I32, WITHOUT_A_CASE, built, rarer_layers, recurrent
from ops.layers import Layers

from jaxrt.ops.core.registry import KERNELS

STEP, INF = 2.0**-8, np.inf


def test_every_registered_operator_has_a_case_or_a_reason():
    with_case = {op.label for family in FAMILIES for op in built(family).builder.operators}
    with_reason = {label for labels in WITHOUT_A_CASE.values() for label in labels.split()}
    assert not with_case & with_reason
    assert with_case | with_reason == {label for label, kernel in KERNELS.items() if not kernel.is_users}


def float_outputs(net):
    return lambda values: [y for y in net.model(*values) if y.dtype == F32]


@pytest.mark.parametrize(
    "family",
    [pytest.param(f, marks=[pytest.mark.slow] * (f in (rarer_layers, recurrent))) for f in FAMILIES],
)
def test_gradients_agree_with_central_differences(family):
    """For each input on its own, along a random direction, with a random weight on every output."""
    net = built(family)
    function = jax.jit(float_outputs(net))
    weights = [net.normal(*y.shape) for y in function(net.values)]
    gradients = jax.jit(lambda values: jax.vjp(function, values)[1](weights)[0])(net.values)
    for n, (value, gradient) in enumerate(zip(net.values, gradients, strict=True)):
        direction = net.rng.choice(F32([-1, 1]), value.shape)
        above, below = (
            function([*net.values[:n], value + step * direction, *net.values[n + 1 :]])
            for step in (STEP, -STEP)
        )
        change = sum(
            np.vdot(w, np.float64(a) - np.float64(b)) for w, a, b in zip(weights, above, below, strict=True)
        )
        reader = next(op for op in net.builder.operators if net.builder.inputs[n] in op.inputs)
        label = f"input {reader.inputs.index(net.builder.inputs[n])} of {reader.label}"
        error = abs(np.vdot(gradient, direction) - change / (2 * STEP))
        assert error < 2e-3 * np.abs(np.asarray(gradient)).sum() + 2e-4, label


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_forward_mode_agrees_with_central_differences(family):
    net = built(family)
    directions = [net.rng.choice(F32([-1, 1]), value.shape) for value in net.values]
    run = jax.jit(lambda values: jax.jvp(float_outputs(net), [values], [directions]))
    step = STEP / 8  # every input moves at once
    above, below = (
        jax.device_get(run([x + h * d for x, d in zip(net.values, directions, strict=True)])[0])
        for h in (step, -step)
    )
    for n, (tangent, a, b) in enumerate(zip(run(net.values)[1], above, below, strict=True)):
        np.testing.assert_allclose(tangent, (a - b) / (2 * step), rtol=1e-2, atol=5e-3, err_msg=f"output {n}")


def test_awkward_points_have_finite_gradients_in_both_modes():
    net, expected = Layers(), []
    op, float32 = net.builder.op, lambda: net.builder.tensor()

    def case(kind, values, gradient, *others, table=None, before=lambda x: [x], **options):
        """`gradient` is that of the sum of the outputs."""
        net.add(kind, [*before(net.feed(F32(values))), *others], table, **options)
        expected.append((kind, np.broadcast_to(F32(gradient), np.shape(values))))

    def discarding_the_first(kind, values, gradient, *others, **options):
        """What a converter makes of `where(valid, f(x), 0)`."""
        valid = np.arange(len(values)).reshape([-1] + [1] * (np.ndim(values) - 1)) > 0
        case(
            "SELECT_V2",
            values,
            gradient,
            F32(0),
            before=lambda x: [valid, op(kind, [x, *others], **options, out=float32())],
        )

    case("SQRT", [0, 0], 0, before=lambda x: [op("SUM", [op("SQUARE", [x]), I32([0])])])
    case("SQRT", [0, 4], [0, 0.25])
    case("L2_NORMALIZATION", [0, 0], 1e6)  # the least norm is 1e-6
    case("RMS_NORM", [0, 0], 10, F32([1, 1]), table="RmsNormOptions", epsilon=0.01)
    case("INSTANCE_NORM", [[[3, 3]]], 0, F32([1]), F32([0]), table="InstanceNormOptions", epsilon=0.01)
    case("POW", [0, 0, 0, 0, -2], [0, 0, 1, 0, 12], F32([0, 0.5, 1, 2, 3]))
    case("POW", [2, 2, 0], [0, 0, np.log(2)], before=lambda x: [F32([0, -3, 2]), x])
    case("ATAN2", [0, 0], [0, 0.5], F32([0, 2]))
    case("COMPLEX_ABS", [0], 0, before=lambda x: [op("CAST", [x], out=net.builder.tensor((), np.complex64))])
    case("RELU", [0, -INF], 0)
    case("RELU6", [0, 6, INF], 0)
    case("HARD_SWISH", [-3, 3], [0, 1])
    case("MAXIMUM", [1, 1], 1, before=lambda x: [x, x])
    case("REDUCE_MAX", [2, 2, -INF], [0.5, 0.5, 0], I32([0]))
    case("REDUCE_PROD", [0, 2, 3], [6, 0, 0], I32([0]))
    for width in (3, 10):
        case(
            "MAX_POOL_2D",
            np.full((1, 1, 2, 1), -5),
            [[1], [0]],
            table="Pool2DOptions",
            before=lambda x: [op("PADV2", [x, I32([[0, 0], [0, 0], [1, 0], [0, 0]]), F32(-INF)])],
            **{"filter_height": 1, "filter_width": width, "stride_h": 1, "stride_w": 3},
        )
    softmax = {"table": "SoftmaxOptions", "beta": 1.0}
    masked = lambda x: [op("SOFTMAX", [op("ADD", [x, F32([0, 0, -INF])])], **softmax)]  # noqa: E731
    case("MUL", [1, 1, 9], [0.25, -0.25, 0], F32([1, 0, 5]), before=masked)
    case("GATHER", [1, 1, -INF], [0.5, -0.5, 0], I32([0]), before=lambda x: [op("LOG_SOFTMAX", [x])])
    discarding_the_first("SOFTMAX", [[-INF, -INF], [1, 2]], 0, **softmax)
    discarding_the_first("LOG", [0, 2], [0, 0.5])
    discarding_the_first("SQRT", [-1, 4], [0, 0.25])
    discarding_the_first("RSQRT", [0, 1], [0, -0.5])
    discarding_the_first("EXP", [999, 0], [0, 1])
    discarding_the_first("DIV", [1, 1], [0, 0.5], F32([0, 2]))

    @jax.jit
    def both_modes(values):
        outputs, pull_back = jax.vjp(float_outputs(net), values)
        _, tangents = jax.jvp(float_outputs(net), [values], [[np.ones(x.shape, F32) for x in values]])
        return pull_back([np.ones(y.shape, F32) for y in outputs])[0], tangents

    for (kind, wanted), gradient, tangent in zip(expected, *both_modes(net.values), strict=True):
        np.testing.assert_allclose(gradient, wanted, rtol=1e-5, atol=1e-6, err_msg=kind)
        np.testing.assert_allclose(
            np.sum(np.asarray(tangent)), wanted.sum(), rtol=1e-5, atol=1e-6, err_msg=kind
        )


def test_a_nan_or_an_overflowing_slope_does_not_pass_for_zero():
    net = Layers()
    net.add("RSQRT", [net.feed(F32([np.nan, 1e-30]))])
    gradient = jax.jit(jax.grad(lambda x: net.model(x)[0].sum()))(*net.values)
    np.testing.assert_array_equal(gradient, [np.nan, -INF])
