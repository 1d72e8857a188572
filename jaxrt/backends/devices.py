"""Choose the devices that run a model."""

import os
from typing import Any

import jax

from ..errors import JaxrtError, quoted

Device = Any  # JAX's class has no stubs


def find_devices(kind: str | None) -> tuple[Device, ...]:
    """This host's "cpu" or "gpu" devices; for None, the best there are."""
    if kind not in (None, "cpu", "gpu"):
        raise JaxrtError(f"the device is 'cpu' or 'gpu', not {quoted(str(kind))}")
    try:
        return tuple(jax.local_devices(backend=kind))
    except RuntimeError as error:
        advice = " For an NVIDIA card, install jaxrt with its `cuda` extra." if kind == "gpu" else ""
        raise JaxrtError(f"JAX finds no {(kind or 'device').upper()} on this machine.{advice}") from error


def describe_device(device: Device) -> str:
    count = len(jax.local_devices(backend=device.platform))
    name = "cpu" if device.platform == "cpu" else f"{device.platform} ({device.device_kind})"
    return name if count == 1 else f"{count} x {name}"


def core_count() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, jax.errors.JaxRuntimeError) and "RESOURCE_EXHAUSTED" in str(error)
