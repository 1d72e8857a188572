"""What a GPU would be given to compile. Lowering for CUDA needs no GPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from networks import NETWORKS, loaded

import jaxrt
from jaxrt.backends.tiling import Tiling
from jaxrt.calibration.statistics.recording import Recorder
from jaxrt.calibration.statistics.shortcuts import quick_plan
from jaxrt.runtime.batching import tiled
from jaxrt.runtime.evaluation import evaluate
from jaxrt.runtime.evaluator import numerics
from jaxrt.runtime.frame import Arguments
from jaxrt.runtime.model import executable_of, host_params
from jaxrt.runtime.speed_passes import optimize

BATCH = 8
PRODUCT = re.compile(r"stablehlo\.(?:dot_general|dot|convolution)\b.*")
HOST_CALL = re.compile(r"stablehlo\.(?:send|recv|infeed|outfeed)\b|callback")
LITERAL = re.compile(r"dense(?:_resource)?<([^>]*)>")
LONGEST_LITERAL = 2 * 4096  # hexadecimal digits


def cuda_module(model):
    """Calibration as StableHLO text."""
    executable = executable_of(model)
    program = optimize(executable.program, "gpu")
    recorder = Recorder(quick_plan(model.graph, executable.entry))

    def per_record(arguments, inputs):
        result = evaluate(program, recorder, arguments, inputs, {})
        return recorder(result), result.faults

    arguments = Arguments(executable.constants(host_params(model)))
    inputs = tuple(jax.ShapeDtypeStruct((BATCH, *t.shape), t.dtype) for t in model.inputs)
    with numerics(program):
        function = jax.jit(tiled(per_record, Tiling(BATCH, BATCH)))
        return jax.export.export(function, platforms=["cuda"])(arguments, inputs, np.int32(1)).mlir_module()


def faults(module):
    # Source locations may hold any word.
    code = "\n".join(line for line in module.splitlines() if not line.startswith("#loc"))
    found = {
        "reduced precision": any(line.count("HIGHEST") != 2 for line in PRODUCT.findall(code)),
        "host callback": HOST_CALL.search(code),
        "large constant": max(map(len, LITERAL.findall(code)), default=0) > LONGEST_LITERAL,
    }
    return [fault for fault, is_there in found.items() if is_there]


def assert_fit_for_cuda(model):
    module = cuda_module(model)
    assert PRODUCT.search(module)
    assert faults(module) == []


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_is_fit_for_cuda(name):
    assert_fit_for_cuda(loaded(NETWORKS[name]()))


@pytest.mark.zoo
def test_a_zoo_model_is_fit_for_cuda(zoo_folder):
    assert_fit_for_cuda(jaxrt.load(zoo_folder / "model.circle"))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: jnp.matmul(x, x, precision="highest"), []),
        (lambda x: x @ x, ["reduced precision"]),
        (lambda x: jax.lax.conv(x[None, None], x[None, None], (1, 1), "VALID"), ["reduced precision"]),
        (lambda x: jax.pure_callback(np.sin, x, x), ["host callback"]),
    ],
)
def test_each_fault_would_be_seen(function, expected):
    lowered = jax.jit(function).trace(np.ones((64, 64), np.float32)).lower()
    assert faults(lowered.as_text(debug_info=True)) == expected


def test_a_large_constant_would_be_seen():
    """Through export, as above: plain lowering in a newer JAX makes arguments of such constants."""
    table = np.arange(4096, dtype=np.float32)
    exported = jax.export.export(jax.jit(lambda x: x + table), platforms=["cuda"])(table)
    assert faults(exported.mlir_module()) == ["large constant"]
