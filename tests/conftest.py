import os

# The commands would otherwise share compiled code through the user's cache folder.
os.environ["JAXRT_CACHE"] = "off"
# The tests keep every core busy, so splitting each compile over threads only adds work.
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")
