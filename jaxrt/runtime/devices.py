"""Choose the device that runs a model."""

from typing import Any

import jax

from ..errors import JaxrtError, quoted

Device = Any  # JAX's class has no stubs


def find_device(kind: str | None) -> Device:
    """The first "cpu" or "gpu"; for None, the best there is."""
    if kind not in (None, "cpu", "gpu"):
        raise JaxrtError(f"the device is 'cpu' or 'gpu', not {quoted(str(kind))}")
    try:
        return jax.local_devices(backend=kind)[0]
    except RuntimeError as error:
        advice = " For an NVIDIA card, install jaxrt with its `cuda` extra." if kind == "gpu" else ""
        raise JaxrtError(f"JAX finds no {(kind or 'device').upper()} on this machine.{advice}") from error


def describe_device(device: Device) -> str:
    return "cpu" if device.platform == "cpu" else f"{device.platform} ({device.device_kind})"
