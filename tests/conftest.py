import gc
import os

import pytest

# The commands would otherwise share compiled code through the user's cache folder.
os.environ["JAXRT_CACHE"] = "off"
# The tests keep every core busy, so splitting a compile or a matrix product over threads only adds work.
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Importing and tracing make millions of objects, which the collector would go through again and again.
gc.set_threshold(50_000, 20, 100)


@pytest.fixture(scope="session", autouse=True)
def compile_each_program_once(tmp_path_factory):
    """Many tests compile the same program. The processes that a test starts get no cache, and compile anew.

    The cache lasts for one run, unless JAX_COMPILATION_CACHE_DIR names its folder.
    """
    import jax

    temporary = tmp_path_factory.getbasetemp()
    of_run = temporary.parent if "PYTEST_XDIST_WORKER" in os.environ else temporary
    folder = os.environ.pop("JAX_COMPILATION_CACHE_DIR", str(of_run / "compiled"))
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # JAX settles at its first compile whether to use a cache. A command would turn it off before then.
    jax.jit(lambda: 0)()
