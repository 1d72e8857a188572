"""Turn the arguments of `quantize` that name types into the quantizer's settings."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..accuracy.blocks.widths import with_byte_weights
from ..errors import JaxrtError, UnsupportedError, printable, quoted, warn
from ..graph import Graph, TensorType
from ..graph.kinds import TABLE_POSITION
from ..graph.selection import layers_of, select
from ..graph.types import GGML_BLOCK
from ..quantization.choices import SCHEMES
from ..quantization.embeddings import all_heads
from ..quantization.passes import check_boundaries
from ..quantization.preparation import quantized_activation
from ..quantization.schemes import TARGETS, precisions
from ..quantization.settings import (
    DTYPES,
    LAYER_DTYPES,
    WEIGHT_DTYPES,
    WEIGHTS_ONLY_DTYPES,
    Config,
    Precision,
    Selections,
    Settings,
    WeightsOnly,
    boundary_types,
    choice,
    read_config,
    type_named,
)

_WEIGHTS_ONLY = {"w8": "int8", "w4": "int4"}
_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")


def choose_types(
    graph: Graph,
    entry: int,
    *,
    is_plain: bool,
    scheme: str | None,
    target: str | None,
    dtype: str | None,
    granularity: str | None,
    input_type: str | Sequence[str] | None,
    output_type: str | Sequence[str] | None,
    config: Any,
    layers: Any,
    weights_only: str | None,
    group_size: int | None,
    tf_style_maxpool: bool,
    save_min_max: bool,
) -> Settings | WeightsOnly:
    target = None if target is None else choice(target, TARGETS, "target")
    if scheme is not None:
        if dtype is not None or weights_only is not None:
            raise JaxrtError("a scheme, a dtype and weights only each name the bit widths; give one of them")
        scheme = choice(scheme, SCHEMES, "scheme")
        weights_only = _WEIGHTS_ONLY.get(scheme)
    config = config if isinstance(config, Config) else read_config(config)
    if weights_only is not None:
        others = input_type or output_type or {dtype, config.dtype} - {None, "uint8"}
        if others or {granularity, config.granularity} - {None, "channel"}:
            raise JaxrtError("quantizing weights only is by channel or group, and takes no other type")
        type = type_named(weights_only, WEIGHTS_ONLY_DTYPES, "weight type")
        _check_groups(group_size, type, target)
        by_name = _weight_types(graph, entry, type, config, layers, is_plain)
        types = WeightsOnly(type, by_name, group_size, target or "circle", has_tables=not is_plain)
        return types if is_plain else with_byte_weights(types, all_heads(graph))
    if group_size is not None:
        raise UnsupportedError(
            "groups are for weights under float activations, since neither format has them in an integer "
            "operator. Use --scheme w4 or w8, or leave out the group size for a scale in each channel."
        )

    if dtype is None and scheme is None:
        dtype = config.dtype
    kept = quantized_activation(graph)
    usual = "int8" if target == "tflite" else str(kept.type) if kept and str(kept.type) in DTYPES else "uint8"
    granularity = config.granularity or "channel" if granularity is None else granularity
    named = default = Precision.named(usual if dtype is None else dtype, granularity)
    layers, inputs, outputs = (
        config.layers_for(graph, entry, _selections(layers, named.per_channel)),
        boundary_types(input_type, "input"),
        boundary_types(output_type, "output"),
    )
    for name in (name for name, p in layers.items() if p.type.is_float and p.weights.is_integer):
        raise JaxrtError(
            f"layer {quoted(name)} is to have integer weights alone, which only --scheme w4 or w8 offers. "
            "Name its activations' bits too, as in w4a16."
        )
    if scheme is not None or not is_plain:
        target = "tflite" if named.type is TensorType.INT8 else target or named.target
        sixteen = "w16a16" if target == "circle" else "w8a16"
        default, wide = precisions(scheme or (sixteen if named.type is TensorType.INT16 else "w8a8"), target)
        default = replace(default, per_channel=Precision.named(str(default.type), granularity).per_channel)
        if target == "tflite":
            layers = {name: _in_tflite(p, wide) for name, p in layers.items()}
        if dtype is not None and named.type is TensorType.UINT8 and target == "tflite":
            inputs, outputs = inputs or (named.type,), outputs or (named.type,)  # as TFLite's converter does
    settings = Settings(default, layers, inputs, outputs, tf_style_maxpool, save_min_max, faithful=is_plain)
    check_boundaries(graph, settings, entry)  # before the long part
    return settings if is_plain else with_byte_weights(settings, all_heads(graph))


def _in_tflite(precision: Precision, wide: Precision) -> Precision:
    """The same widths, in signed types."""
    weights = TensorType.INT4 if precision.weights is TensorType.UINT4 else wide.weights
    if precision.type.is_float:
        return precision
    type = precision.type if precision.type is TensorType.INT16 else TensorType.INT8
    return Precision(type, precision.per_channel, weights)


def _check_groups(size: Any, type: TensorType, target: str | None) -> None:
    if size is None:
        return
    if not isinstance(size, int | np.integer) or size < 2:
        raise JaxrtError(f"the group size must be a whole number of at least 2, not {printable(repr(size))}")
    if target == "tflite" and (type is not TensorType.INT4 or size % GGML_BLOCK):
        raise UnsupportedError(
            f"LiteRT runs groups only of 4-bit weights, and only in multiples of {GGML_BLOCK}. Change the "
            "scheme or the group size, or write a .circle file."
        )
    if type not in (TensorType.INT4, TensorType.INT8):
        raise UnsupportedError(f"groups are for 4- and 8-bit weights, not {type}. Leave out the group size.")
    if target != "tflite" and size != GGML_BLOCK:
        warn(f"jaxrt runs groups of {size} in a .circle file, but ONE's runtime only those of {GGML_BLOCK}")


def _weight_types(
    graph: Graph, entry: int, type: TensorType, config: Config, layers: Any, is_plain: bool
) -> dict[str, TensorType]:
    selections, kinds = _selections(layers, True), (*_WEIGHTED, *(() if is_plain else TABLE_POSITION))
    for selector, _ in (*config.selections, *selections):
        if not any(layer.op.kind in kinds for layer in select(layers_of(graph), entry, selector)):
            raise JaxrtError(
                f"{quoted(str(selector))} would change nothing: only the weights of {', '.join(kinds)} "
                "are quantized, and it selects none of those"
            )
    by_name = config.layers_for(graph, entry, selections)
    if by_name and type.is_float:
        raise JaxrtError("float16 is for all weights alike; leave out the layers, or choose integer weights")
    for name in (name for name, p in by_name.items() if p.weights in (TensorType.UINT8, TensorType.UINT4)):
        raise JaxrtError(
            f"layer {quoted(name)} is to have integer activations, in a model that keeps them float. "
            f"Give its weights' type: {', '.join(WEIGHT_DTYPES)} or float32."
        )
    return {name: precision.weights for name, precision in by_name.items()}


def _selections(layers: Any, per_channel: bool) -> Selections:
    if layers is None:
        return ()
    if not isinstance(layers, Mapping):
        raise JaxrtError('`layers` takes {selector: type}, such as {"SOFTMAX": "int16"}')
    words = {selector: choice(word, LAYER_DTYPES, "layer type") for selector, word in layers.items()}
    named = ((selector, Precision.named(word, "channel", LAYER_DTYPES)) for selector, word in words.items())
    return tuple((s, replace(p, per_channel=per_channel or p.type is TensorType.INT16)) for s, p in named)
