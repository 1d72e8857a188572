"""Keep compiled functions on disk, where a later process finds them without tracing.

It is off until `use_folder` is called, as the commands do. An entry is a checksum and a pickle of machine
code, so the folder must be the user's alone.
"""

import hashlib
import os
import pickle
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from ..backends.devices import Device
from ..backends.xla import outside_jax_cache
from .cache_keys import environment, key_of, source_digest

_CHECKSUM_BYTES = 32


class _Store(NamedTuple):
    folder: Path
    source: str  # the digest of jaxrt's code when the process started


_store: _Store | None = None


def use_folder(folder: Path | None) -> None:
    global _store
    source = source_digest() if folder else None
    _store = _Store(folder, source) if folder and source else None


def is_on() -> bool:
    return _store is not None


def load_or_compile(
    function: Callable[..., Any], build: Callable[[Any], Any], devices: tuple[Device, ...], facts: Any
) -> Any:
    """`build(jitted function)`, which lowers and compiles it, or what that gave in an earlier process.

    `facts` must settle what is traced, and with which argument types and options. If they are None,
    or `key_of` cannot tell them apart, nothing is kept.
    """
    store = _store
    key = key_of(store.source, environment(devices), facts) if store and facts is not None else None
    if store is None or key is None:
        return build(jax.jit(function, keep_unused=True))
    path = store.folder / f"program-{key}"
    with suppress(Exception):  # whatever is wrong with an entry, it is a miss
        return _load(path, devices)
    with outside_jax_cache(function) as renamed:
        compiled = build(jax.jit(renamed, keep_unused=True))
    with suppress(Exception):  # a full disk, or a device whose code cannot be serialized
        if source_digest() == store.source:  # or a module that was imported late may be the edited one
            _save(path, compiled)
    return compiled


def _checksum(path: Path, payload: bytes | memoryview) -> bytes:
    """It covers the name, so that an entry under another's name is refused too."""
    digest = hashlib.sha256(path.name.encode())
    digest.update(payload)
    return digest.digest()


def _load(path: Path, devices: tuple[Device, ...]) -> Any:
    content = memoryview(path.read_bytes())
    checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    if checksum != _checksum(path, payload):
        raise ValueError("the entry is damaged")
    code, takes, gives = pickle.loads(payload)
    compiled = deserialize_and_load(code, takes, gives, devices[0].client, devices)
    with suppress(OSError):
        path.touch()  # the entries that were used last are kept longest
    return compiled


def _save(path: Path, compiled: Any) -> None:
    payload = pickle.dumps(serialize(compiled))
    handle, scratch = tempfile.mkstemp(dir=path.parent)  # if it is left behind, it ages out like an entry
    with open(handle, "wb") as file:
        file.writelines([_checksum(path, payload), payload])
    os.replace(scratch, path)
