"""Attributes that are worked out on first use, once, whichever thread comes first."""

import threading
from functools import cached_property
from typing import Any, TypeVar

Value = TypeVar("Value")

_LOCK = threading.RLock()  # not one for each object, which could then be neither copied nor pickled


class lazy(cached_property[Value]):
    """Since Python 3.12, `cached_property` alone lets each of several threads keep a value of its own."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        with _LOCK:
            return super().__get__(instance, owner)
