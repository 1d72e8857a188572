"""Every XLA option and undocumented detail of JAX that jaxrt relies on. Check these when JAX is upgraded.

Importing this loads no JAX, since the command line reads it first.
"""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Options = dict[str, Any]

COMMAND_ENVIRONMENT = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
"""JAX would take 75% of a GPU's memory at once."""

COMPILER_VARIABLES = ("XLA_", "TF_XLA_", "PJRT_", "NPROC", "NVIDIA_TF32")
"""How the names start of the environment variables that may change compiled code, JAX's settings aside."""

DAMAGED_CACHE_ENTRY = re.compile(r"Error reading persistent compilation cache entry for '(\w+)'")
"""JAX's warning. The names of the entry's files start with the quoted name and a hyphen."""

_CPU_BATCHES: Options = {
    # Each core has a batch of its own, so order the operators to save memory. That also compiles sooner.
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
    "xla_cpu_prefer_vector_width": 512,  # by default, XLA leaves half of an AVX-512 register unused
}


def inference_options(platform: str) -> Options | None:
    """Keep the optimization barriers of the CPU's kernels.

    jaxlib 0.10 would drop them before it fuses. Later releases keep them, and ignore that pass's name.
    The other pass makes one kernel of a tiny loop, and fails if that holds a barrier.
    """
    passes = "cse_barrier_expander,small-while-loop-hoisting"
    return {"xla_disable_hlo_passes": passes} if platform == "cpu" else None


def training_options(platform: str) -> Options | None:
    """A GPU would add up gradients in an order that differs from run to run."""
    return {"xla_gpu_deterministic_ops": True} if platform == "gpu" else None


def compile_batches(lowered: Any, platform: str, options: Options | None, one_thread: bool) -> Any:
    """With a batch for each core, it only adds work to share each loop and product out over threads too."""
    import jax

    if platform == "cpu":
        tuned = (options or {}) | _CPU_BATCHES
        if one_thread:
            passes = filter(None, [tuned.get("xla_disable_hlo_passes"), "cpu-parallel-task-assigner"])
            tuned |= {"xla_disable_hlo_passes": ",".join(passes), "xla_cpu_multi_thread_eigen": False}
        try:
            return lowered.compile(tuned)
        except jax.errors.JaxRuntimeError as error:
            if "No such compile option" not in str(error):  # XLA's options come and go
                raise
    return lowered.compile(options)


@contextmanager
def outside_jax_cache(function: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """`function` in a form that JAX's own cache on disk neither serves nor keeps, if the block compiles it.

    That would store it twice, and serializing what was deserialized may lose the machine code. The
    function's name is part of JAX's key, and nothing is ever written under this one.
    """
    from jax._src.config import persistent_cache_min_compile_time_secs

    def kept_by_jaxrt(*arguments: Any) -> Any:
        return function(*arguments)

    with persistent_cache_min_compile_time_secs(math.inf):
        yield kept_by_jaxrt


def behind_tracers(value: Any) -> Any:
    """Outside a `jit`, the tracers of `vmap` (in `val`) and `grad` (in `primal`) hold the caller's array."""
    import jax

    while isinstance(value, jax.core.Tracer):
        value = getattr(value, "val", getattr(value, "primal", None))
    return value
