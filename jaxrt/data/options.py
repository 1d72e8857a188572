"""The options for reading a data set. Imports no JAX, so that `--help` can use it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from ..errors import DataError
from .formats import READERS

FORMATS = (*(name for name, format in READERS.items() if format.has_flag), "random")
INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos")
LAYOUTS = ("nhwc", "nchw")


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """Settings for `data`. Each has a command-line flag of the same name; `format` is `--data-format`."""

    format: str | None = None
    """One of hdf5, list, directory, csv, numpy, images and random. By default the data tells."""
    limit: int | None = None
    """Read only the first so many records."""
    bind: Mapping[str | int, str | int] = field(default_factory=dict, hash=False)
    """From a CSV's binding id, or an array's key, to the name or position of an input."""
    seed: int = 0
    """For random data."""

    scale: float | None = None
    """Values become `(value * scale - mean) / std`. Pixels need it: 1/255 for [0, 1], 1 for [0, 255]."""
    mean: float | Sequence[float] | None = None
    """One number, or one for each channel in the order that the model gets them."""
    std: float | Sequence[float] | None = None

    resize: int | tuple[int, int] | None = None
    """An image's shorter side, or its (height, width), before the centre is cut out at the model's size."""
    crop: bool = False
    """Keep an image's proportions and cut out its centre, instead of stretching it."""
    interpolation: str = "bilinear"
    bgr: bool = False
    """Give the model blue, green, red."""
    layout: str | None = None
    """nhwc or nchw, for an input whose shape does not tell where its channels are."""

    def __post_init__(self) -> None:
        for name, choices in (("format", FORMATS), ("layout", LAYOUTS), ("interpolation", INTERPOLATIONS)):
            is_unset = getattr(self, name) is None and name != "interpolation"
            self._require(name, is_unset or getattr(self, name) in choices, f"one of {', '.join(choices)}")
        self._require("limit", self.limit is None or _is_whole(self.limit, 1), "a whole number, 1 or more")
        self._require("seed", _is_whole(self.seed, 0), "a whole number, 0 or more")
        self._require("bind", isinstance(self.bind, Mapping), "a dict from ids to inputs")
        self._require("scale", self.scale is None or _is_factor(self.scale), "a finite number other than 0")
        self._require("mean", _holds(self.mean, _is_finite), "finite numbers")
        self._require("std", _holds(self.std, _is_factor), "finite numbers other than 0")
        sides = self.resize
        fits = _holds(sides, lambda side: _is_whole(side, 1))
        is_pair = not isinstance(sides, Sequence) or len(sides) == 2
        self._require("resize", fits and is_pair, "a number of pixels, or (height, width)")
        if self.scale is None and (self.mean is not None or self.std is not None):
            raise DataError(
                "a mean or deviation needs a scale, to say what it is measured in: "
                "add --scale 1/255 if it is for values in [0, 1], or --scale 1 for values as they are stored"
            )

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise DataError(f"the data option `{name}` is {getattr(self, name)!r}, expected {expected}")


def _is_whole(value: Any, lowest: int) -> bool:
    return isinstance(value, Integral) and int(value) >= lowest


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _is_factor(value: Any) -> bool:
    return _is_finite(value) and value != 0


def _holds(values: Any, test: Any) -> bool:
    """Whether `values` is absent, or is one or more values that pass."""
    if values is None:
        return True
    values = list(values) if hasattr(values, "__len__") else [values]
    return bool(values) and all(map(test, values))
