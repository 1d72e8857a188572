"""Limit the sizes that a file may declare, so that a damaged size is refused instead of allocated."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from decimal import Decimal
from functools import lru_cache
from numbers import Real
from typing import Any

from .errors import JaxrtError, UnsupportedError, quoted

VARIABLE = "JAXRT_LIMITS"
_UNITS = {"": 1} | {
    letter + ending: base**power
    for power, letter in enumerate("kmgt", 1)
    for ending, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
_SETTING = re.compile(r"([\w-]+)\s*=\s*(\d+(?:_\d+)*(?:\.\d+)?(?:e\+?\d{1,2})?)\s*([a-z]*)", re.ASCII)
_LARGEST = 2**63 - 1
_HARMLESS_BYTES = 256 << 20


@dataclass(frozen=True)
class Limits:
    rank: int = 32
    tensor_bytes: int = 32 << 30
    count: int = 10_000_000
    nesting: int = 32
    loop_iterations: int = 1_000_000
    archive_bytes: int = 32 << 30
    expansion: int = 200


NAMES = tuple(asdict(Limits()))
_chosen: dict[str, int] = {}  # for the whole process, so that the threads that read ahead see them too


def current() -> Limits:
    """The defaults, under what the environment sets, under what `set_limits` or `--limits` sets."""
    return _combined(os.environ.get(VARIABLE, ""), tuple(_chosen.items()))


def require(name: str, found: int, what: str) -> None:
    """Refuse `found` if it is over the limit `name`. `what` names the quantity: "the rank of tensor 'x'"."""
    limit = getattr(current(), name)
    if found <= limit:
        return
    unit = " bytes" if name.endswith("_bytes") else ""
    if found > _LARGEST:
        raise UnsupportedError(f"{what} is over 2**63{unit}, which no limit allows")
    raise UnsupportedError(f"{what} is {found:,}{unit}, over the limit of {limit:,}. {_advice(name)}")


def require_proportion(found: int, stored: int, what: str, harmless: int = _HARMLESS_BYTES) -> None:
    """Refuse a small file that stands for something huge: `found` against the `stored` that it comes from."""
    limit = current().expansion
    if found > max(harmless, stored * limit):
        raise UnsupportedError(
            f"{what} is {found:,}, which is {-(-found // max(stored, 1)):,} times what the file holds and "
            f"over the limit of {limit:,} times. {_advice('expansion')}"
        )


def require_unpacked(size: int, packed: int, what: str) -> None:
    """Refuse to unpack `size` bytes from `packed`, if that is too much or out of all proportion."""
    require("archive_bytes", size, what)
    require_proportion(size, packed, what)


def _advice(name: str) -> str:
    return (
        f"If that is no mistake, raise the limit with `jaxrt --limits {name}=N ...`, {VARIABLE}={name}=N "
        f"or jaxrt.set_limits({name}=N)."
    )


def set_limits(
    *,
    rank: int | None = None,
    tensor_bytes: int | None = None,
    count: int | None = None,
    nesting: int | None = None,
    loop_iterations: int | None = None,
    archive_bytes: int | None = None,
    expansion: int | None = None,
) -> dict[str, int]:
    """Raise or lower, for this process, the sizes past which a file is refused. Call it before loading.

    A limit that is left out stays as it is. Returns all the limits as they were, so that
    `set_limits(**previous)` restores them.
    """
    given = {name: value for name, value in locals().items() if value is not None}
    previous = asdict(current())
    _chosen.update({name: _whole(name, value) for name, value in given.items()})
    return previous


@contextmanager
def overridden(values: Mapping[str, int]) -> Iterator[None]:
    """`set_limits` for the length of a block."""
    before = dict(_chosen)
    set_limits(**values)
    try:
        yield
    finally:
        _chosen.clear()
        _chosen.update(before)


def parse(text: str) -> dict[str, int]:
    """The limits in a text such as `rank=64,tensor_bytes=100GB`."""
    values: dict[str, int] = {}
    for item in filter(None, map(str.strip, re.split(r"[,;\r\n]", text))):
        match = _SETTING.fullmatch(item.lower())
        if match is None or match[3] not in _UNITS:
            raise JaxrtError(
                f"got {quoted(item)}, expected NAME=NUMBER with commas only between limits, "
                "such as rank=64,tensor_bytes=100GB"
            )
        name = match[1].replace("-", "_")
        if name not in NAMES:
            raise JaxrtError(f"there is no limit {quoted(match[1])}; there are {', '.join(NAMES)}")
        if re.fullmatch(r"\d+\.000", match[2]) and not match[3]:  # one, or a thousand?
            raise JaxrtError(f"got {quoted(item)}, expected a whole number without a point")
        value = _whole(name, Decimal(match[2]) * _UNITS[match[3]])
        if values.setdefault(name, value) != value:
            raise JaxrtError(f"the limit {name} is given twice, as {values[name]} and as {value}")
    return values


def _whole(name: str, value: Any) -> int:
    is_number = isinstance(value, Real | Decimal) and not isinstance(value, bool)
    if not (is_number and 1 <= value <= _LARGEST and value == int(value)):
        raise JaxrtError(f"the limit {name} is {quoted(str(value))}, expected a whole number from 1 to 2**63")
    return int(value)


@lru_cache(maxsize=8)
def _combined(environment: str, chosen: tuple[tuple[str, int], ...]) -> Limits:
    try:
        return replace(Limits(), **parse(environment) | dict(chosen))
    except JaxrtError as error:
        raise JaxrtError(f"{VARIABLE}: {error}") from None
