"""What XLA makes of jaxrt's programs for an H100. This needs JAX's CUDA plugin, but no GPU."""

from functools import partial

import h100
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from networks import NETWORKS, loaded, random_records
from on_device import outputs_of
from sketch import Sketch

import jaxrt
from jaxrt.graph import Quantization
from jaxrt.runtime.runner import RunOptions

pytestmark = pytest.mark.skipif(not h100.HAS_PLUGIN, reason="needs JAX's CUDA plugin")


def faults(programs):
    found = {
        "record by record": programs[-1].name != h100.BATCH_PROGRAM,
        "TF32": any(program.rounded_products for program in programs),
    }
    return [fault for fault, is_there in found.items() if is_there]


def calibration(graph, **options):
    work = partial(jaxrt.calibrate, loaded(graph), random_records(graph, 2), **options)
    return h100.programs_of(work, h100.BATCH_PROGRAM, assemble=False)


def inference(graph, records, assemble=False, **options):
    work = partial(outputs_of, loaded(graph), records, RunOptions(**options))
    return h100.programs_of(work, h100.BATCH_PROGRAM, assemble)[-1]


@pytest.mark.parametrize(
    ("name", "options"),
    [("transformer", {}), ("mobilenet", {"histograms": True}), ("resnet18", {"channels": True})],
)
def test_calibration_stays_on_the_device_at_full_precision(name, options):
    assert faults(calibration(NETWORKS[name](small=True), **options)) == []


def test_ranges_cost_few_kernels_and_bytes_beside_inference():
    graph = NETWORKS["resnet18"]()
    plain = inference(graph, random_records(graph, 2), batch_size=256)
    calibrating = calibration(graph, batch_size=256)
    assert faults(calibrating) == []
    assert 21 <= len(plain.kernels) < len(calibrating[-1].kernels) <= 2 * len(plain.kernels)
    assert plain.bytes_moved < calibrating[-1].bytes_moved <= 1.25 * plain.bytes_moved


def test_pixels_reach_the_card_as_bytes():
    graph = NETWORKS["resnet18"](small=True)
    pixels, options = random_records(graph, 2).astype(np.uint8), {"scale": 1 / 255, "mean": (0.4, 0.5, 0.6)}
    work = partial(jaxrt.calibrate, loaded(graph), pixels, data_options=jaxrt.DataOptions(**options))
    programs = h100.programs_of(work, h100.BATCH_PROGRAM, assemble=False)
    assert faults(programs) == [] and programs[-1].traced.jaxpr.in_avals[-2].dtype == np.uint8


def test_kernels_and_bytes_are_counted():
    [program] = h100.programs_of(lambda: jax.jit(jnp.add)(*np.ones((2, 100), np.float32)), assemble=False)
    assert [size for _, size in program.kernels] == [3 * 400]


@pytest.mark.parametrize("with_integers", [False, True])  # they turn 64-bit types on
def test_what_is_promised_to_the_bit_has_no_inexact_instruction(with_integers):
    s = Sketch()
    x = s.input((1, 4, 4, 8))
    outputs = [s.binary("DIV", s.op("SQRT", [x], s.shape(x)), s.binary("DIV", x, np.float32(0.3)))]
    if with_integers:
        as_bytes = {"dtype": np.uint8, "table": Quantization((0.3,), (3,))}
        stored = s.op("QUANTIZE", [x], s.shape(x), **as_bytes)
        weights = s.constant(np.arange(64, dtype=np.uint8).reshape(8, 8), as_bytes["table"])
        summed = s.op("FULLY_CONNECTED", [stored, weights], (16, 8), **as_bytes)
        shares = {"dtype": np.uint8, "table": Quantization((1 / 256,), (0,)), "beta": 1.0}
        outputs.append(s.op("SOFTMAX", [summed], (16, 8), "SoftmaxOptions", **shares))
    graph = s.graph(*outputs)
    program = inference(graph, random_records(graph, 2), assemble=True, batch_size=2)
    assert "div.rn.f64" in program.ptx and "sqrt.rn.f64" in program.ptx
    assert (program.inexact_instructions, faults([program])) == (set(), [])


def test_a_callers_own_gradient_keeps_full_precision():
    graph = NETWORKS["resnet18"](small=True)

    def loss(model, x):
        return model(x)[0].sum()

    def work():
        jax.jit(jax.grad(loss))(loaded(graph), random_records(graph, 1))

    program = h100.programs_of(work, "loss", assemble=False)[-1]
    assert "convBackwardFilter" in program.hlo
    assert program.rounded_products == []


def test_a_fall_back_to_single_records_would_be_seen():
    s = Sketch()
    signs = s.op("LESS", [s.input((1, 4)), np.float32(0)], (1, 4), dtype=bool)
    assert faults(calibration(s.graph(s.op("WHERE", [signs], (4, 2), dtype=np.int64)))) == [
        "record by record"
    ]


def test_a_call_to_the_host_would_be_seen(monkeypatch):
    monkeypatch.setattr(jax.lax, "reduce_max", lambda x, axes: jax.debug.print("{}", x) or x.max(axes))
    s = Sketch()
    with pytest.raises(h100.CallsHost):
        calibration(s.graph(s.dense(s.input((1, 64)), 64)))


def test_tf32_would_be_seen():
    s = Sketch()
    for y in s.dense(x := s.input((1, 8, 8, 64)), 64), s.conv(x, 64, 3):
        assert faults(calibration(s.graph(y), precision="tf32")) == ["TF32"]


def test_an_approximation_would_be_seen():
    def approximating(x, y):
        return jnp.sqrt(x) / y

    [program] = h100.programs_of(lambda: jax.jit(approximating)(*np.ones((2, 64), np.float32)))
    assert program.inexact_instructions == {"div.full.f32", "sqrt.approx.f32"}
