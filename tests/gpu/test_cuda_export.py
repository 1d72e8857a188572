"""What a GPU would be given to compile. Lowering for CUDA needs no GPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends.spying import kernels_traced
from networks import NETWORKS, loaded

import jaxrt
from jaxrt.runtime.batching import Batched

BATCH = 8
PRODUCT = re.compile(r"stablehlo\.(?:dot_general|dot|convolution)\b.*")
HOST_CALL = re.compile(r"stablehlo\.(?:send|recv|infeed|outfeed)\b|callback")
LITERAL = re.compile(r"dense(?:_resource)?<([^>]*)>")
LONGEST_LITERAL = 2 * 4096  # hexadecimal digits


class Exported(Exception):
    pass


@pytest.fixture
def cuda_module(gpu_programs, monkeypatch):
    """The StableHLO text of the program that `jaxrt.calibrate` is about to compile for a model."""

    def export(self, shared, batch, tiling):
        assert tiling.width == BATCH
        function, *shapes = self.traceable(batch, tiling)
        jitted = jax.jit(function, keep_unused=True)
        raise Exported(jax.export.export(jitted, platforms=["cuda"])(shared, *shapes).mlir_module())

    def module_of(model):
        record = tuple(np.zeros(tensor.shape, tensor.dtype) for tensor in model.inputs)
        with pytest.raises(Exported) as caught:
            jaxrt.calibrate(model, [record] * BATCH, device="cpu", batch_size=BATCH)
        return str(caught.value)

    monkeypatch.setattr(Batched, "compile", export)
    return module_of


def faults(module):
    # Source locations may hold any word.
    code = "\n".join(line for line in module.splitlines() if not line.startswith("#loc"))
    found = {
        "reduced precision": any(line.count("HIGHEST") != 2 for line in PRODUCT.findall(code)),
        "host callback": HOST_CALL.search(code),
        "large constant": max(map(len, LITERAL.findall(code)), default=0) > LONGEST_LITERAL,
    }
    return [fault for fault, is_there in found.items() if is_there]


def assert_fit_for_cuda(module):
    assert PRODUCT.search(module)
    assert faults(module) == []


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_is_fit_for_cuda(name, cuda_module, monkeypatch):
    cpu_kernels = kernels_traced(monkeypatch)
    assert_fit_for_cuda(cuda_module(loaded(NETWORKS[name]())))
    assert cpu_kernels == []


@pytest.mark.zoo
def test_a_zoo_model_is_fit_for_cuda(zoo_folder, cuda_module):
    assert_fit_for_cuda(cuda_module(jaxrt.load(zoo_folder / "model.circle")))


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
