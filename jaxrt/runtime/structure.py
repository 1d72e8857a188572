"""Hash a graph without its weights, for `jit` to compare, and serialize it so for `jax.export`."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import cache
from typing import Any, cast

import numpy as np

from ..circle import parse_graph, serialize_graph
from ..errors import UnsupportedError
from ..graph import Graph
from ..graph.names import Place

_VERSION = 1
_NUMBERING = ("buffer", "buffer_count")  # saving new weights may change these, and nothing depends on them
_SCALARS = {type(None), bool, int, float, str}


def structure_digest(graph: Graph, weights: Iterable[Place]) -> str:
    """Names, ranges and metadata count too: under `jit`, either of two equal models may stand for both."""
    digest = hashlib.sha256()

    def add(value: Any) -> None:
        if type(value) in _SCALARS:  # most are, and the tests below are slow
            digest.update(f"{value!a},".encode())
        elif isinstance(value, np.ndarray):
            digest.update(f"{value.dtype}{value.shape}".encode())
            digest.update(np.ascontiguousarray(value).data)
        elif is_dataclass(value):
            add([getattr(value, name) for name in _hashed_fields(cast(Any, type(value)))])
        elif isinstance(value, Mapping):
            add([[key, value[key]] for key in sorted(value)])
        elif isinstance(value, list | tuple) and not all(isinstance(item, int | float) for item in value):
            digest.update(b"[%d" % len(value))
            for item in value:
                add(item)
        else:
            digest.update(f"{value!a},".encode())

    add(graph.with_tensors({(s, i): replace(graph.subgraphs[s].tensors[i], raw=None) for s, i in weights}))
    return digest.hexdigest()


@cache
def _hashed_fields(record: type) -> list[str]:
    return [field.name for field in fields(record) if field.name not in _NUMBERING]


def pack_structure(graph: Graph, weights: Iterable[Place], facts: Mapping[str, Any]) -> bytes:
    """A line of JSON, then a compressed Circle file whose weights are zeros."""
    tensors = {(s, index): graph.subgraphs[s].tensors[index] for s, index in weights}
    blank = graph.with_tensors({p: t.with_data(np.zeros(t.shape, t.dtype)) for p, t in tensors.items()})
    return json.dumps({"version": _VERSION, **facts}).encode() + b"\n" + zlib.compress(serialize_graph(blank))


def unpack_structure(packed: bytes) -> tuple[Graph, dict[str, Any]]:
    header, _, body = bytes(packed).partition(b"\n")
    facts = json.loads(header)
    if (version := facts.pop("version")) > _VERSION:
        raise UnsupportedError(f"this export holds a model of format version {version}. Upgrade jaxrt.")
    return parse_graph(zlib.decompress(body)), facts
