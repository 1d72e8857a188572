"""Tell kinds of processor apart, since compiled code and its rounding differ between them. Needs no JAX."""

import hashlib
import platform
from contextlib import suppress


def processor_digest() -> str:
    features = platform.processor()
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        features = next((line for line in lines if line.startswith(("flags", "Features"))), features)
    return hashlib.sha256(f"{platform.machine()} {features}".encode()).hexdigest()[:12]
