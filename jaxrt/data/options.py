"""The options for reading a data set. Imports no JAX, so that `--help` can use it."""

import math
import os
import re
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field
from fractions import Fraction
from numbers import Integral, Real
from typing import Any

from ..errors import DataError
from .formats import READERS

FORMATS = (*(name for name, format in READERS.items() if format.has_flag), "random")
INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos")
LAYOUTS = ("nhwc", "nchw")
PRESETS: dict[str, dict[str, Any]] = {
    "imagenet": {"scale": 1 / 255, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},
}
_BOUND = r"(?:\d{1,18}|\d{1,3}(?:\.\d{1,9})?%)?"


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """Settings for `data`. Each has a command-line flag of the same name; `format` is `--data-format`."""

    format: str | None = None
    """One of hdf5, list, directory, csv, numpy, images and random. By default the data tells."""
    limit: int | None = None
    """Read only so many records: the first, or some of each class if the data is sorted by its own labels."""
    sample: int | None = None
    """Read only so many records, drawn at random with `seed`."""
    part: str | None = None
    """A slice of the records in a fixed, shuffled order: ":200" and "200:" share none. Also "10%:"."""
    classes: str | os.PathLike[str] | Sequence[str] | None = field(default=None, hash=False)
    """The model's class names in order, or a file with one a line. By default, the sorted names."""
    bind: Mapping[str | int, str | int] = field(default_factory=dict, hash=False)
    """From a CSV's binding id, or an array's key, to the name or position of an input."""
    seed: int = 0
    """For `sample` and for random data."""

    preset: str | None = None
    """imagenet, for torchvision's resize, centre crop and normalization. Other options override its parts."""
    scale: float | None = None
    """Values become `(value * scale - mean) / std`. Pixels need it: 1/255 for [0, 1], 1 for [0, 255]."""
    mean: float | Sequence[float] | None = None
    """One number, or one for each channel in the order that the model gets them."""
    std: float | Sequence[float] | None = None

    resize: int | tuple[int, int] | None = None
    """An image's shorter side, or its (height, width), before the centre is cut out at the model's size."""
    crop: bool = False
    """Keep an image's proportions and cut out its centre, instead of stretching it."""
    crop_pct: float | None = None
    """The share of an image's shorter side that the crop keeps, as in timm. A preset has 0.875."""
    interpolation: str = "bilinear"
    bgr: bool = False
    """Give the model blue, green, red."""
    layout: str | None = None
    """nhwc or nchw, for an input whose shape does not tell where its channels are."""

    def __post_init__(self) -> None:
        named = {"format": FORMATS, "layout": LAYOUTS, "interpolation": INTERPOLATIONS, "preset": (*PRESETS,)}
        for name, choices in named.items():
            is_unset = getattr(self, name) is None and name != "interpolation"
            self._require(name, is_unset or getattr(self, name) in choices, f"one of {', '.join(choices)}")
        for name, value in PRESETS.get(self.preset or "", {}).items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, value[::-1] if self.bgr and name != "scale" else value)
        for name, count in (("limit", self.limit), ("sample", self.sample)):
            self._require(name, count is None or _is_whole(count, 1), "a whole number, 1 or more")
        is_slice = isinstance(self.part, str) and re.fullmatch(f"{_BOUND}:{_BOUND}", self.part) is not None
        self._require("part", self.part is None or is_slice, "a slice such as ':200', '200:' or '10%:'")
        has_names = isinstance(self.classes, os.PathLike | Collection | None)
        is_ordered = not isinstance(self.classes, Set | Mapping)
        self._require("classes", has_names and is_ordered, "a path, or a list of names")
        is_share = self.crop_pct is None or (_is_finite(self.crop_pct) and 0 < self.crop_pct <= 1)
        self._require("crop_pct", is_share, "a number above 0, and at most 1")
        self._require("seed", _is_whole(self.seed, 0), "a whole number, 0 or more")
        self._require("bind", isinstance(self.bind, Mapping), "a dict from ids to inputs")
        self._require("scale", self.scale is None or _is_factor(self.scale), "a finite number other than 0")
        self._require("mean", _holds(self.mean, _is_finite), "finite numbers")
        self._require("std", _holds(self.std, _is_factor), "finite numbers other than 0")
        sides = self.resize
        fits = _holds(sides, lambda side: _is_whole(side, 1))
        is_pair = not isinstance(sides, Sequence) or len(sides) == 2
        self._require("resize", fits and is_pair, "a number of pixels, or (height, width)")
        for first, second in (("limit", "sample"), ("resize", "crop_pct")):
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise DataError(f"the data options `{first}` and `{second}` exclude each other; give one")
        if self.scale is None and (self.mean is not None or self.std is not None):
            raise DataError(
                "a mean or deviation needs a scale, to say what it is measured in: "
                "add --scale 1/255 if it is for values in [0, 1], or --scale 1 for values as they are stored"
            )

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise DataError(f"the data option `{name}` is {getattr(self, name)!r}, expected {expected}")


def part_bounds(part: str, count: int) -> list[int | None]:
    """The start and stop of a `part` of so many records."""
    return [
        int(Fraction(end[:-1]) * count / 100) if end.endswith("%") else int(end) if end else None
        for end in part.split(":")
    ]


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
