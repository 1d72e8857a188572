"""Hash all that a compiled function depends on, so that it can be found again without tracing it."""

import glob
import hashlib
import os
import sys
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import jax
import jaxlib
import ml_dtypes
import numpy as np

from .. import limits
from ..backends.cpu.processor import processor_digest
from ..backends.devices import core_count
from ..backends.xla import COMPILER_VARIABLES

_SOURCE = str(Path(__file__).parents[1])
_PLAIN = (type(None), bool, int, float, str, bytes)


class _Opaque(Exception):
    """What the value does cannot be told from its description."""


def key_of(*facts: Any) -> str | None:
    """None unless they are all plain data, or jaxrt's own records and functions.

    Anyone else's code may have changed since, and a closure or a mutable object may hold anything.
    """
    try:
        return hashlib.sha256(ascii(_described(facts)).encode()).hexdigest()
    except _Opaque:
        return None


def types_of(arguments: Any) -> Any:
    """A pytree of arrays without their values, for `key_of`."""
    return jax.tree.map(lambda leaf: repr(jax.typeof(leaf)), arguments)


def environment(devices: tuple[Any, ...]) -> tuple[Any, ...]:
    """The libraries, settings and hardware under which this thread would compile now."""
    return (
        sys.version,
        [library.__version__ for library in (jax, jaxlib, np, ml_dtypes)],
        {name: repr(value) for name, value in sorted(jax.config.values.items()) if "cache" not in name},
        {name: value for name, value in sorted(os.environ.items()) if name.startswith(COMPILER_VARIABLES)},
        limits.current(),
        [(device.id, device.device_kind, device.client.platform_version) for device in devices],
        processor_digest(),
        core_count(),
    )


def source_digest() -> str | None:
    """Of jaxrt's code as it is on disk, since an edit changes no version. None if there is no source."""
    names, digest = sorted(glob.glob("**/*.py", root_dir=_SOURCE, recursive=True)), hashlib.sha256()
    for name in names:
        with open(f"{_SOURCE}/{name}", "rb", buffering=0) as file:
            digest.update(os.fsencode(name) + hashlib.sha256(file.read()).digest())
    return digest.hexdigest() if names else None


def _described(value: Any) -> Any:
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind in (tuple, list):
        return [*map(_described, value)]
    if kind is frozenset:
        return "set", sorted(ascii(_described(item)) for item in value)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return kind.__name__, str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).digest()
    if kind is dict:
        return "dict", _described(list(value.items()))
    if kind is MethodType:
        return "method", _own_name(value.__func__), _described(value.__self__)
    if kind is FunctionType:
        return "function", _own_name(value)
    if isinstance(value, Enum):
        return _own_name(kind), value.name
    if isinstance(value, tuple):
        return _own_name(kind), _described(tuple(value))
    if is_dataclass(kind) and kind.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        return _own_name(kind), [_described(getattr(value, field.name)) for field in fields(kind)]
    raise _Opaque


def _own_name(code: Any) -> str:
    is_closure = "<" in code.__qualname__ or hasattr(code, "__wrapped__")
    if is_closure or not code.__module__.startswith("jaxrt."):
        raise _Opaque
    return f"{code.__module__}.{code.__qualname__}"
