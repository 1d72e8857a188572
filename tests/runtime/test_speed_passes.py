"""Each rewrite for speed fires, and a batch then agrees with the plain path and LiteRT, tensor by tensor."""

import re

import numpy as np
import pytest
from agreement import assert_same
from backends.spying import kernels_traced
from builder import Builder, litert

import jaxrt
from jaxrt.graph import Quantization
from jaxrt.pipelines.records import open_records
from jaxrt.runtime import batching
from jaxrt.runtime.frame import Freedom, Hook
from jaxrt.runtime.runner import Runner, RunOptions


class Trusting(Hook):
    freedom = Freedom.ASSUME_FINITE


def outputs(result):
    return result.outputs


@pytest.fixture
def compiled(monkeypatch):
    """The StableHLO text and XLA options of each program that is compiled for batches."""
    programs, compile_batches = [], batching.compile_batches

    def spy(lowered, platform, options, one_thread):
        programs.append((lowered.as_text(), options))
        return compile_batches(lowered, platform, options, one_thread)

    monkeypatch.setattr(batching, "compile_batches", spy)
    return programs


def run(model, record, plain=False):
    runner = Runner(model, Trusting(), outputs, RunOptions("cpu", batch_size=2, plain=plain))
    ((_, found),) = runner.stream(open_records([record], model).batches(runner.batch_size))
    return found


def assert_rewrites_agree(b, results, rng):
    """Compiles the plain program first, then the rewritten one, then calibration's."""
    graph, model = b.graph(*results), b.model(*results)
    record = tuple(rng.normal(size=tensor.shape).astype(np.float32) for tensor in model.inputs)
    expected = litert(graph, *record)
    for plain in (True, False):
        found = run(model, record, plain)
        for tensor, value, wanted in zip(model.outputs, found, expected, strict=True):
            assert_same(value[0], wanted, 1e-4, f"{tensor.name}, plain={plain}")
    ranges = jaxrt.calibrate(model, iter([record]), device="cpu")  # an iterator counts as a long job
    for tensor, wanted in zip(model.outputs, expected, strict=True):
        assert_same(
            np.ravel(ranges.series(tensor.name)), np.array([wanted.min(), wanted.max()]), 1e-4, tensor.name
        )


def weights(rng, *shape):
    return (rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)


@pytest.mark.parametrize("padding", ["SAME", pytest.param("VALID", marks=pytest.mark.slow)])
def test_convolutions_and_pools(padding, monkeypatch):
    rng, b, results, traced = np.random.default_rng(0), Builder(), [], kernels_traced(monkeypatch)
    for image, filters, strides in [
        ((1, 9, 11, 32), (40, 3, 3), (1, 1)),  # Winograd, large tiles
        ((2, 5, 7, 136), (128, 3, 3), (1, 1)),  # Winograd, small tiles
        ((2, 17, 18, 16), (20, 3, 3), (1, 1)),  # Winograd, thin
        ((1, 9, 9, 12), (16, 1, 1), (1, 1)),  # unrolled
        ((1, 13, 10, 3), (8, 3, 3), (2, 2)),
        ((2, 9, 14, 1), (24, 2, 5), (1, 3)),
        ((1, 8, 9, 4), (5, 1, 1), (2, 2)),  # direct
        ((2, 20, 15, 6), (7, 1, 1), (1, 1)),  # pointwise
        ((1, 7, 8, 6), (7, 3, 2), (2, 1)),  # direct
    ]:
        window = {"padding": padding, "stride_h": strides[0], "stride_w": strides[1]}
        inputs = [b.input(image), weights(rng, *filters, image[3]), weights(rng, filters[0])]
        results.append(b.op("CONV_2D", inputs, "Conv2DOptions", **window))
    fed = [
        b.input((1, 16, 16, 16)),
        b.input((16, 3, 3, 16)),
        weights(rng, 16),
    ]  # each record has its own filters
    results.append(b.op("CONV_2D", fed, "Conv2DOptions", padding=padding, stride_h=1, stride_w=1))
    x, window = b.input((1, 9, 8, 3)), {"padding": padding, "stride_h": 2, "stride_w": 3}
    inputs = [x, weights(rng, 1, 3, 2, 6), weights(rng, 6)]
    spread = {"depth_multiplier": 2, "dilation_h_factor": 2}
    results.append(b.op("DEPTHWISE_CONV_2D", inputs, "DepthwiseConv2DOptions", **window, **spread))
    results.append(b.op("MAX_POOL_2D", [x], "Pool2DOptions", filter_height=3, filter_width=2, **window))
    for size in (1, 18, 24, 5), (1, 17, 22, 5) if padding == "SAME" else (1, 19, 24, 5):
        inputs = [np.int32(size), weights(rng, 5, 2, 3, 3), x]
        results.append(b.op("TRANSPOSE_CONV", inputs, "TransposeConvOptions", out=b.tensor(size), **window))
    assert_rewrites_agree(b, results, rng)
    convolutions = ["winograd"] * 3 + ["unrolled"] * 3 + ["direct", "pointwise", "direct", "winograd"]
    others = ["depthwise", "small_max_pool"] + ["transposed_in_blocks"] * 2
    assert traced == (convolutions + others) * 2  # in the run and in calibration, and not in the plain run


def test_work_on_rows(compiled, monkeypatch):
    rng, b, traced = np.random.default_rng(0), Builder(), kernels_traced(monkeypatch)
    x, gate, by_row = b.input((10, 7, 9, 8)), b.input((10, 1, 1, 8)), b.input((7, 1, 1))
    results = [
        b.op("MUL", [x, other], "MulOptions", fused_activation_function="RELU6")
        for other in (x, gate, by_row, weights(rng, 8), weights(rng, 9, 1), np.float32([3]))
    ]
    results.append(b.op("PRELU", [x, weights(rng, 1, 1, 8)]))
    margins = np.int32([[0, 0], [2, 1], [0, 3], [0, 0]])
    results.append(b.op("PADV2", [b.op("RELU", [x]), margins, np.float32([-7])]))
    for size in (14, 18), (7, 27), (14, 20):
        for rules in {}, {"align_corners": True}, {"half_pixel_centers": True}:
            results.append(b.op("RESIZE_BILINEAR", [x, np.int32(size)], "ResizeBilinearOptions", **rules))
    assert_rewrites_agree(b, results, rng)
    assert traced == (["elementwise"] * 8 + ["image_padding"] + ["resize_by_whole_factors"] * 9) * 2
    (plain, _), *rewritten = compiled
    assert "x7x72xf32" not in plain
    for text, options in rewritten:
        assert "x7x72xf32" in text and "cse_barrier_expander" in options["xla_disable_hlo_passes"]


def test_filters_are_prepared_once_and_a_costly_result_is_kept(compiled):
    rng, b = np.random.default_rng(0), Builder()
    filters = b.op("DEQUANTIZE", [np.float16(weights(rng, 7, 3, 2, 6))], out=b.tensor((7, 3, 2, 6)))
    y = b.op("CONV_2D", [b.input((1, 7, 8, 6)), filters], "Conv2DOptions", stride_h=1, stride_w=1)
    run(b.model(y), (weights(rng, 1, 7, 8, 6),))
    ((text, _),) = compiled
    assert "%arg0: tensor<3x2x6x7xf32>" in text and "7x3x2x6" not in text
    assert text.count("optimization_barrier") == 1


def test_a_tiny_model_runs_in_a_loop_over_its_batch(compiled):
    b, records = Builder(), np.linspace(-4, 4, 34, dtype=np.float32)[:, None]
    ranges = jaxrt.calibrate(
        b.model(b.op("HARD_SWISH", [b.input((1, 1))])), records, batch_size=34, device="cpu"
    )
    assert_same(ranges.maxima[:, 1:], records * np.clip(records + 3, 0, 6) / 6)
    assert "stablehlo.while" in compiled[0][0]


def test_cancelled_transposes(compiled):
    rng, b = np.random.default_rng(0), Builder()
    first, last = np.int32([0, 3, 1, 2]), np.int32([0, 2, 3, 1])
    x, other = (b.op("TRANSPOSE", [b.input((1, 5, 5, 5)), first]) for _ in range(2))
    scaled = b.op("MUL", [x, weights(rng, 5, 1, 1)], "MulOptions")
    shifted = b.op("SUB", [weights(rng, 5), scaled], "SubOptions", fused_activation_function="RELU")
    joined = b.op("ADD", [shifted, other], "AddOptions")
    crossed = b.op("ADD", [joined, b.op("TRANSPOSE", [other, first])], "AddOptions")
    padded = b.op("PADV2", [joined, np.int32([[0, 0], [0, 1], [2, 0], [1, 3]]), np.float32([7])])
    assert_rewrites_agree(
        b, [scaled, shifted, joined, crossed, padded, b.op("TRANSPOSE", [padded, last])], rng
    )
    pads = [re.findall(r"stablehlo\.pad .*-> (.*)", text) for text, _ in compiled[:2]]
    assert pads[0] != pads[1]  # the padding moved to other axes


def test_elementwise_operators_between_transposes_run_in_the_first_layout(compiled):
    rng, b = np.random.default_rng(0), Builder()
    x = b.op("TRANSPOSE", [b.input((1, 3, 4, 5)), np.int32([0, 3, 1, 2])])
    y = b.op("PAD", [b.op("MUL", [x, weights(rng, 5, 1, 1)]), np.int32([[0, 0], [0, 0], [1, 1], [1, 1]])])
    model = b.model(b.op("TRANSPOSE", [y, np.int32([0, 2, 3, 1])]))
    record = (weights(rng, 1, 3, 4, 5),)
    assert_same(*(run(model, record, plain)[0] for plain in (True, False)))
    for (text, _), shape, last in zip(compiled, ("5x3x4", "3x4x5"), ("transpose", "pad"), strict=True):
        assert re.search(f"stablehlo.multiply .*x{shape}xf32", text)
        returned = re.search(r"return (%\d+)", text)[1]
        assert f"{returned} = stablehlo.{last} " in text


def test_a_nan_spreads_no_further_than_in_a_direct_convolution(monkeypatch):
    rng, b, traced = np.random.default_rng(0), Builder(), kernels_traced(monkeypatch)
    inputs = [b.input((1, 8, 8, 32)), weights(rng, 32, 3, 3, 32), weights(rng, 32)]
    model = b.model(b.op("CONV_2D", inputs, "Conv2DOptions", stride_h=1, stride_w=1))
    image = np.ones((1, 8, 8, 32), np.float32)
    image[0, 4, 4, 0] = np.nan
    with pytest.warns(jaxrt.JaxrtWarning):
        assert jaxrt.calibrate(model, iter([image]), device="cpu").left_out[:, 0].tolist() == [1, 9 * 32]
    assert traced == ["winograd", "direct"]


@pytest.mark.parametrize(("dtype", "zero"), [(np.int8, -128), (np.uint8, 5)])
def test_padding_after_an_8_bit_pool(dtype, zero):
    """XLA fuses the two into a library whose 8-bit sums saturate."""
    b, stored = Builder(), {"dtype": dtype, "quantization": Quantization((0.03,), (zero,))}
    window = {"stride_w": 2, "stride_h": 2, "filter_width": 2, "filter_height": 2}
    y = b.op(
        "MAX_POOL_2D", [b.input((1, 64, 64, 28), **stored)], "Pool2DOptions", out=b.tensor(**stored), **window
    )
    y = b.op("PAD", [y, np.int32([[0, 0]] * 3 + [[0, 4]])], out=b.tensor(**stored))
    image = np.random.default_rng(0).integers(-128, 128, (1, 64, 64, 28)).astype(dtype)
    assert_same(b.model(y)(image)[0], litert(b.graph(y), image)[0])
