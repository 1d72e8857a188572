"""What to quantize to: the model's types, and the per-layer JSON configuration."""

import json
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from ..errors import DataError, UnsupportedError, printable, quoted
from ..graph import Graph, TensorType
from ..graph.ends import Tie
from ..graph.names import did_you_mean
from ..graph.selection import Layer, Selector, layers_of, select
from ..io.file_kinds import explain
from ..io.files import PathLike
from .choices import SCHEMES

DTYPES = ("uint8", "int16", "int8")
WEIGHT_DTYPES = ("int4", "int8", "int16")
WEIGHTS_ONLY_DTYPES = (*WEIGHT_DTYPES, "float16")
LAYER_DTYPES = (*DTYPES, "float32", "int4", *SCHEMES)
# The activations and weights of a layer that is set apart by a scheme's name, in Circle's types.
LAYER_SCHEMES = {
    "w8a8": (TensorType.UINT8, TensorType.UINT8),
    "w8a16": (TensorType.INT16, TensorType.UINT8),
    "w4a8": (TensorType.UINT8, TensorType.UINT4),
    "w4a16": (TensorType.INT16, TensorType.UINT4),
    "w8": (TensorType.FLOAT32, TensorType.INT8),
    "w4": (TensorType.FLOAT32, TensorType.INT4),
    "int4": (TensorType.FLOAT32, TensorType.INT4),
}
GRANULARITIES = ("layer", "channel")
BOUNDARY_TYPES = ("uint8", "int16", "int8", "float32", "int32", "int64", "bool")
# ONE's circle-mpqsolver and its editor write "model_path", which nothing reads.
_CONFIG_KEYS = ("layers", "default_quantization_dtype", "default_granularity", "model_path")
_LAYER_KEYS = ("name", "names", "select", "dtype", "granularity", "alternate")
_MOST_CONFIG_BYTES = 32 << 20
_CANNOT_BE_NAMED = ("IF", "WHILE", "CUSTOM", "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")


def choice(word: Any, known: Collection[str], what: str) -> str:
    if not isinstance(word, str) or word.lower() not in known:
        found = quoted(word) if isinstance(word, str) else f"{printable(repr(word))}, which is not a string"
        raise UnsupportedError(f"Unsupported {what}. Found {found}; use {', '.join(known)}.")
    return word.lower()


def type_named(word: Any, known: Collection[str], what: str) -> TensorType:
    return TensorType[choice(word, known, what).upper()]


def boundary_types(words: str | Sequence[str] | None, side: str) -> tuple[TensorType, ...]:
    """One type, a list, or a list joined by commas."""
    if isinstance(words, str):
        words = [word.strip() for word in words.split(",")]
    elif not isinstance(words, Sequence):
        words = [] if words is None else [words]
    return tuple(type_named(word, BOUNDARY_TYPES, f"{side} type") for word in words)


@dataclass(frozen=True)
class Precision:
    """`type` is that of the activations, and unless given that of the `weights` too."""

    type: TensorType
    per_channel: bool = True
    weights: TensorType = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        object.__setattr__(self, "weights", self.type if self.weights is None else self.weights)

    @property
    def target(self) -> str:
        """Whose convention this is. Only TFLite's has signed weights of 8 bits or fewer."""
        return "tflite" if self.weights in (TensorType.INT8, TensorType.INT4) else "circle"

    @classmethod
    def named(cls, dtype: Any, granularity: Any, known: Collection[str] = DTYPES) -> "Precision":
        word = choice(dtype, known, "output type")
        type, weights = LAYER_SCHEMES.get(word) or (TensorType[word.upper()],) * 2
        per_channel = choice(granularity, GRANULARITIES, "granularity") == "channel"
        if type is TensorType.INT16 and not per_channel:
            raise UnsupportedError(
                "Layer-wise quantization only supports uint8 dtype. For int16, use granularity channel."
            )
        return cls(type, per_channel, weights)


@dataclass(frozen=True)
class Settings:
    """
    layers        by the name of an operator's output. Of several that become one operator, the last counts
    input_types   one for all float inputs, or one for each input; likewise `output_types`
    as_one        keep ONE's result for an attention mask that ONE accepts, although it ruins the model
    faithful      give the bits of ONE's quantizer, or of plain int8, rather than the best such model
    narrow_ranges if not faithful: by a tensor's name, the range for its conversion to 8 bits
    ties          inputs and outputs that get one type, scale and zero point
    """

    default: Precision
    layers: Mapping[str, Precision] = field(default_factory=dict)
    input_types: tuple[TensorType, ...] = ()
    output_types: tuple[TensorType, ...] = ()
    tf_style_maxpool: bool = False
    save_min_max: bool = False
    as_one: bool = False
    faithful: bool = True
    narrow_ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    ties: tuple[Tie, ...] = ()

    @property
    def target(self) -> str:
        return self.default.target

    @property
    def is_faithful(self) -> bool:
        """Weights of another type than their activations have no bits to be faithful to."""
        return self.faithful and all(p.weights is p.type for p in (self.default, *self.layers.values()))

    def __post_init__(self) -> None:
        tflite = self.default.target == "tflite"
        foreign = TensorType.INT16 if tflite else TensorType.INT8
        if foreign in self.input_types + self.output_types and (self.is_faithful or not tflite):
            raise UnsupportedError(f"a model of {self.default.type} cannot have {foreign} inputs or outputs")
        for name, layer in self.layers.items():
            if layer.type.is_integer and layer.target != self.default.target:
                mixes = "float32" if self.is_faithful else "float32, and with int16 that has int8 weights"
                raise UnsupportedError(
                    f"layer {quoted(name)} is to be {layer.type} in a model of {self.default.type}, "
                    f"but int8 mixes only with {mixes}"
                )


@dataclass(frozen=True)
class WeightsOnly:
    """The weights' type in a model that stays float. `layers` have their own, by the name of an output."""

    type: TensorType
    layers: Mapping[str, TensorType] = field(default_factory=dict)
    group_size: int | None = None
    target: str = "circle"
    has_tables: bool = False  # whether embedding tables are quantized too


Layers = tuple[tuple[str, Precision], ...]
Selections = tuple[tuple[Selector, Precision], ...]


@dataclass(frozen=True)
class Config:
    """`candidates` are ONE's exact names: the main list of layers, and each `alternate` to it."""

    candidates: tuple[Layers, ...] = ((),)
    dtype: str | None = None
    granularity: str | None = None
    selections: Selections = ()

    def layers_for(self, graph: Graph, entry: int = 0, overrides: Selections = ()) -> dict[str, Precision]:
        """By name, in rising precedence: what is selected, what is named, and then the `overrides`."""
        named = self._named(graph)
        if not self.selections and not overrides:
            return named
        layers = layers_of(graph)
        writers = {name: [layer for layer in layers if name in layer.names] for name in named}
        chosen = _last_of(
            *_selected(layers, entry, self.selections).items(),
            *((layer, precision) for name, precision in named.items() for layer in writers[name]),
            *_selected(layers, entry, overrides).items(),
        )
        by_name = {name: precision for layer, precision in chosen.items() for name in layer.names}
        running = graph.reachable(entry)
        for layer in (layer for layer in layers if layer.subgraph in running and _takes_settings(layer)):
            for name in (name for name in layer.names if by_name.get(name) != chosen.get(layer)):
                raise DataError(
                    f"operator {layer.position} of subgraph {layer.subgraph} shares the name {quoted(name)} "
                    "with another, and layers of one name take one type. Select them all, by that name."
                )
        return by_name

    def _named(self, graph: Graph) -> dict[str, Precision]:
        """The one candidate whose names the model has."""
        writers = {
            subgraph.tensors[index].name: op
            for subgraph in graph.subgraphs
            for op in subgraph.operators
            for index in op.outputs
        }
        missing = [[name for name, _ in layers if name not in writers] for layers in self.candidates]
        fitting = [layers for layers, names in zip(self.candidates, missing, strict=True) if not names]
        if not fitting:
            near = did_you_mean(missing[0][0], writers)
            raise DataError(
                f"No such layer named {quoted(missing[0][0])}"
                + (", and no alternate fits the model either" if len(missing) > 1 else "")
                + (f"; {near}" if near else ".")
                + ' A layer has the full name of its output tensor; "select" also takes parts and globs.'
            )
        if len(fitting) > 1:
            raise DataError(f"{len(fitting)} of the configuration's alternates fit the model; only one may")
        repeats = Counter(writers[name] for name, _ in fitting[0])
        for name, _ in fitting[0]:
            if writers[name].kind in _CANNOT_BE_NAMED:
                raise DataError(f"layer {quoted(name)} is {writers[name].label}, which takes no settings")
            if repeats[writers[name]] > 1:
                raise DataError(f"Duplicate layer name {quoted(name)}: name each operator once")
        return dict(fitting[0])


def _selected(layers: list[Layer], entry: int, selections: Selections) -> dict[Layer, Precision]:
    groups = []
    for selector, precision in selections:
        found = select(layers, entry, selector)
        if not (usable := list(filter(_takes_settings, found))):
            raise DataError(f"{quoted(str(selector))} selects {found[0].op.label}, which takes no settings")
        groups.append((selector, usable, precision))
    chosen = _last_of(*((layer, precision) for _, found, precision in groups for layer in found))
    for selector, found, precision in groups:
        if all(chosen[layer] != precision for layer in found):
            raise DataError(
                f"{quoted(str(selector))} would change nothing, since later selectors take all its layers. "
                "The last one wins, so put the wider ones first."
            )
    return chosen


def _takes_settings(layer: Layer) -> bool:
    return bool(layer.names) and layer.op.kind not in _CANNOT_BE_NAMED


def _last_of(*pairs: tuple[Layer, Precision]) -> dict[Layer, Precision]:
    """Each layer's last setting, in the order of those."""
    chosen: dict[Layer, Precision] = {}
    for layer, precision in pairs:
        chosen.pop(layer, None)
        chosen[layer] = precision
    return chosen


def read_config(source: PathLike | Mapping[str, Any] | None) -> Config:
    """`source` is the JSON file, or its parsed contents."""
    if source is None or isinstance(source, Mapping):
        return _config(source or {})
    if not isinstance(source, str | os.PathLike):
        raise DataError(f"the configuration is a {type(source).__name__}, expected a dict or a file's path")
    try:
        with open(source, "rb") as file:
            content = file.read(_MOST_CONFIG_BYTES + 1)  # It may be a device, or a model given by mistake.
        if len(content) > _MOST_CONFIG_BYTES:
            raise ValueError(f"it has over {_MOST_CONFIG_BYTES:,} bytes, which no configuration needs")
        return _config(json.loads(content, object_pairs_hook=_without_repeats))
    except OSError as error:
        raise DataError(f"Cannot open config file. {quoted(source)}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        problem = explain(source, "a JSON configuration") or error
        raise DataError(f"Cannot parse config file (json format). {quoted(source)}: {problem}") from error
    except (DataError, UnsupportedError) as error:
        raise type(error)(f"{quoted(source)}: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise DataError(f"one object has the key {quoted(key[:200])} {count} times; give it once")
    return dict(pairs)


def nearest_key(key: Any, known: Collection[str], likeness: float = 0) -> str | None:
    """Case does not count. `likeness` runs from 0 for any key to 1 for the same."""
    spellings = {name.lower(): name for name in known}
    return next(map(spellings.get, get_close_matches(str(key)[:200].lower(), spellings, 1, likeness)), None)


def _check_keys(entry: Mapping[Any, Any], known: Sequence[str], owner: str) -> None:
    for key in (key for key in entry if key not in known):
        hint = ". Ranges come from calibration" if key in ("min", "max") else ""
        raise DataError(
            f"{owner} has the unknown key {quoted(str(key)[:200])}; the nearest known key is "
            f"'{nearest_key(key, known)}'. It may have {', '.join(known)}{hint}."
        )


def _config(root: Any) -> Config:
    entries = root.get("layers", []) if isinstance(root, Mapping) else None
    if not isinstance(entries, list) or not all(isinstance(entry, Mapping) for entry in entries):
        raise DataError('the configuration should be an object whose "layers" is a list of objects')
    _check_keys(root, _CONFIG_KEYS, "the configuration")
    main: list[tuple[str, Precision]] = []
    selections: list[tuple[Selector, Precision]] = []
    alternates = []
    for position, entry in enumerate(entries):
        _check_keys(entry, _LAYER_KEYS, f"layer {position} of the configuration")
        if "dtype" not in entry or not {"name", "names", "select"} & entry.keys():
            raise DataError(
                f'layer {position} of the configuration needs a "dtype", and "name", "names" or "select"'
            )
        granularity = entry.get("granularity", "channel")
        precision = Precision.named(entry["dtype"], granularity, LAYER_DTYPES)
        if (selectors := entry.get("select", [])) == [] and not {"name", "names"} & entry.keys():
            raise DataError(f"layer {position} of the configuration selects nothing")
        selections += [
            (each, precision) for each in (selectors if isinstance(selectors, list) else [selectors])
        ]
        main += _layers([entry["name"]] if "name" in entry else [], precision)
        main += _layers(entry.get("names", []), precision)
        if not isinstance(others := entry.get("alternate", {}), Mapping):
            raise DataError(f'"alternate" in layer {position} should be an object of name lists')
        alternates += [_layers(names, precision) for names in others.values()]
    dtype, granularity = root.get("default_quantization_dtype"), root.get("default_granularity")
    return Config(
        (tuple(main), *alternates),
        None if dtype is None else choice(dtype, DTYPES, "output type"),
        None if granularity is None else choice(granularity, GRANULARITIES, "granularity"),
        tuple(selections),
    )


def _layers(names: Any, precision: Precision) -> Layers:
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise DataError(f"layer names should be a list of strings, not {quoted(repr(names)[:200])}")
    return tuple((name, precision) for name in names)
