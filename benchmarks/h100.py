"""Compile for an H100 what jaxrt would run on one, on a machine with no GPU, and count what it would cost.

This needs JAX's CUDA plugin and NVIDIA's ptxas, but no driver. Tuning needs the card, so the kernels are
the compiler's first choice.
"""

import math
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import jax
import numpy as np
from jax.experimental import topologies
from jax.extend.core import jaxpr_as_fun, subjaxprs

HAS_PLUGIN = find_spec("jax_cuda13_plugin") is not None

# The SXM card of 80 GB, from NVIDIA's data sheet and the limits of compute capability 9.0.
MEMORY, BANDWIDTH, FLOAT32_RATE = 80 * 10**9, 3.35e12, 67e12
_CARD = {
    "cuda_compute_capability": "{major: 9}",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": MEMORY,
    "memory_bandwidth": int(BANDWIDTH),
    "l2_cache_size": 50 << 20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "max_blocks_per_multiprocessor": 32,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "registers_per_core_limit": 1 << 16,
    "registers_per_block_limit": 1 << 16,
    **{f"block_dim_limit_{axis}": n for axis, n in zip("xyz", (2**31 - 1, 65535, 65535), strict=True)},
    **{f"thread_dim_limit_{axis}": n for axis, n in zip("xyz", (1024, 1024, 64), strict=True)},
}
BATCH_PROGRAM = "run"  # the name of the function that `Batched` compiles

_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*?)\)(?:, (.*))?$", re.MULTILINE)
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+))\[([\d,]*)\]")


@dataclass(frozen=True)
class Compiled:
    traced: Any
    hlo: str  # after optimization
    ptx: Any = None
    peak_bytes: Any = None

    @property
    def name(self) -> str:
        return self.traced.fun_name

    @property
    def kernels(self) -> list[tuple[str, int]]:
        """Each fusion and library call, with the bytes of its operands and results, each counted once."""
        instructions = _INSTRUCTION.findall(self.hlo)
        sizes = {name: _bytes_of(shape) for name, shape, *_ in instructions}
        return [
            (name, sizes[name] + sum(sizes[operand] for operand in set(re.findall(r"%([\w.-]+)", operands))))
            for name, _, kind, operands, _ in instructions
            if kind in ("fusion", "custom-call")
        ]

    @property
    def operations(self) -> float:
        """Counted before optimization, since XLA cannot see into a library call."""
        return self.traced.lower().cost_analysis()["flops"]

    @property
    def bytes_moved(self) -> int:
        return sum(size for _, size in self.kernels)

    @property
    def inexact_instructions(self) -> set[str]:
        """Those that approximate, flush subnormal numbers to zero, or round a product and a sum as one.

        A matrix product's kernel may do the last, which leaves sums of whole numbers exact.
        """
        found = re.findall(r"\b(?:\w+\.(?:approx|full)[.\w]*|[.\w]+\.ftz[.\w]*)", self.ptx)
        others = [kernel for kernel in self.ptx.split(".entry ") if not kernel.startswith("gemm_fusion")]
        return {*found, *re.findall(r"\bfma\.\w+\.f\d+", "".join(others))}

    @property
    def rounded_products(self) -> list[str]:
        """Float32 convolutions and matrix products whose factors the card may round to TF32."""
        return [
            name
            for name, shape, kind, _, details in _INSTRUCTION.findall(self.hlo)
            if (kind in ("dot", "convolution") or re.search(r'target="__(cudnn\$conv|cublas)', details))
            and shape.lstrip("(").startswith("f32")
            and not re.search(r"highest\W+highest", details, re.IGNORECASE)
        ]


def _bytes_of(shape: str) -> int:
    return sum(
        math.prod(int(size) for size in sizes.split(",") if size) * int(bits or 8) // 8
        for _, bits, sizes in _ARRAY.findall(shape)
    )


@cache
def _on_card() -> Any:
    card = " ".join(f"{field}: {value}" for field, value in _CARD.items())
    target = (
        'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" runtime_version {major: 13} '
        f"dnn_version_info {{major: 9 minor: 20}} gpu_device_info {{{card}}}"
    )
    devices = topologies.get_topology_desc("", "cuda", target_config=target, topology="1x1x1").devices
    return jax.NamedSharding(jax.sharding.Mesh(np.array(devices), ("card",)), jax.P())


class CallsHost(Exception):
    """The card would wait for Python. Such a program cannot even be compiled without one."""


def _primitives(jaxpr: Any) -> set[str]:
    return {equation.primitive.name for equation in jaxpr.eqns}.union(*map(_primitives, subjaxprs(jaxpr)))


def compile_traced(traced: Any, options: dict[str, Any] | None = None, assemble: bool = True) -> Compiled:
    """`traced` is the result of a jitted function's `trace`.

    Without `assemble` the compiler stops once it has chosen the kernels, in a tenth of the time. There is
    then no PTX and no memory analysis.
    """
    if calls := sorted(name for name in _primitives(traced.jaxpr) if re.search("callback|print", name)):
        raise CallsHost(", ".join(calls))
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_on_card()) for x in traced.jaxpr.in_avals]
    lowered = _jit(jaxpr_as_fun(traced.jaxpr), out_shardings=_on_card()).lower(*shapes)
    options = (options or {}) | {"xla_gpu_autotune_level": 0}
    if not assemble:
        early = {"xla_gpu_experimental_early_exit": "EARLY_EXIT_POINT_AFTER_CONFIG_ASSIGNMENT"}
        return Compiled(traced, lowered.compile(options | early).as_text())
    with tempfile.TemporaryDirectory() as folder:
        compiled = lowered.compile(options | {"xla_dump_to": folder, "xla_dump_emitter_re": "ptx"})
        ptx = "".join(path.read_text() for path in Path(folder).glob("*.ptx"))
    memory = compiled.memory_analysis()
    peak = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return Compiled(traced, compiled.as_text(), ptx, peak)


@contextmanager
def posing_as_gpu() -> Iterator[None]:
    """The CPU says that it is an H100, so that jaxrt picks a GPU's kernels, options and batch sizes."""
    cpus = jax.local_devices(backend="cpu")
    with ExitStack() as stack:
        stack.enter_context(patch.object(type(cpus[0]), "platform", "gpu"))
        stack.enter_context(
            patch.object(type(cpus[0]), "memory_stats", lambda _: {"bytes_limit": MEMORY * 3 // 4})
        )
        stack.enter_context(patch.object(jax, "default_backend", lambda: "gpu"))
        stack.enter_context(patch.object(jax, "local_devices", lambda backend=None: cpus))
        yield


_jit = jax.jit


class _Watched:
    """A jitted function that shows `see` each program before that is compiled or run."""

    def __init__(self, see: Callable[[Any, Any], None], function: Any, **settings: Any) -> None:
        self._see, self._jitted = see, _jit(function, **settings)
        self._options = settings.get("compiler_options")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitted, name)

    def __call__(self, *arguments: Any) -> Any:
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments)):
            self._see(self._jitted.trace(*arguments), self._options)
        return self._jitted(*arguments)

    def lower(self, *arguments: Any) -> Any:
        self._see(self._jitted.trace(*arguments), self._options)
        return self._jitted.lower(*arguments)


class _Reached(BaseException):
    pass


def programs_of(work: Callable[[], Any], until: str | None = None, assemble: bool = True) -> list[Compiled]:
    """Every function that `work` jits, compiled for an H100. The CPU runs them in its place.

    The work is given up at the first function that is named `until`, which comes last and is not run.
    """
    programs: dict[Any, Compiled] = {}

    def see(traced: Any, options: dict[str, Any] | None) -> None:
        if traced.jaxpr not in programs:
            programs[traced.jaxpr] = compile_traced(traced, options, assemble)
        if traced.fun_name == until:
            raise _Reached

    with (
        posing_as_gpu(),
        patch.object(jax, "jit", lambda *a, **k: _Watched(see, *a, **k)),
        suppress(_Reached),
    ):
        work()
    return list(programs.values())
