"""Turn the arguments of `quantize` that name types into the quantizer's settings."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..errors import JaxrtError, quoted
from ..graph import Graph, TensorType
from ..graph.selection import layers_of, select
from ..quantization.choices import SCHEMES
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
    tf_style_maxpool: bool,
    save_min_max: bool,
) -> Settings | WeightsOnly:
    target = None if target is None else choice(target, TARGETS, "target")
    if scheme is not None:
        if dtype is not None or weights_only is not None:
            raise JaxrtError("a scheme, a dtype and weights only each name the bit widths; give one of them")
        scheme = choice(scheme, SCHEMES, "scheme")
        weights_only = _WEIGHTS_ONLY.get(scheme)
    if weights_only is not None:
        others = config or input_type or output_type or dtype not in (None, "uint8")
        if others or granularity not in (None, "channel"):
            raise JaxrtError("quantizing weights only is by channel, and takes no config or other type")
        return _weights_only(
            graph, entry, type_named(weights_only, WEIGHTS_ONLY_DTYPES, "weight type"), layers
        )

    config = config if isinstance(config, Config) else read_config(config)
    if dtype is None and scheme is None:
        dtype = config.dtype
    kept = quantized_activation(graph)
    usual = "int8" if target == "tflite" else str(kept.type) if kept and str(kept.type) in DTYPES else "uint8"
    granularity = config.granularity or "channel" if granularity is None else granularity
    named = default = Precision.named(usual if dtype is None else dtype, granularity)
    layers, inputs, outputs = (
        config.layers_for(graph, entry, _selections(layers, named.per_channel, LAYER_DTYPES)),
        boundary_types(input_type, "input"),
        boundary_types(output_type, "output"),
    )
    if scheme is not None or not is_plain:
        target = "tflite" if named.type is TensorType.INT8 else target or named.target
        sixteen = "w16a16" if target == "circle" else "w8a16"
        default, wide = precisions(scheme or (sixteen if named.type is TensorType.INT16 else "w8a8"), target)
        default = replace(default, per_channel=Precision.named(str(default.type), granularity).per_channel)
        if target == "tflite":
            layers = {name: wide if p.type is TensorType.INT16 else p for name, p in layers.items()}
        if dtype is not None and named.type is TensorType.UINT8 and target == "tflite":
            inputs, outputs = inputs or (named.type,), outputs or (named.type,)  # as TFLite's converter does
            narrow = {
                name: replace(default, per_channel=p.per_channel)
                for name, p in layers.items()
                if p.type is named.type
            }
            layers |= narrow
    settings = Settings(default, layers, inputs, outputs, tf_style_maxpool, save_min_max, faithful=is_plain)
    check_boundaries(graph, settings, entry)  # before the long part
    return settings


def _weights_only(graph: Graph, entry: int, type: TensorType, layers: Any) -> WeightsOnly:
    selections = _selections(layers, True, (*WEIGHT_DTYPES, "float32"))
    if selections and type.is_float:
        raise JaxrtError("float16 is for all weights alike; leave out the layers, or choose integer weights")
    for selector, _ in selections:
        if not any(layer.op.kind in _WEIGHTED for layer in select(layers_of(graph), entry, selector)):
            raise JaxrtError(
                f"{quoted(str(selector))} would change nothing: only the weights of {', '.join(_WEIGHTED)} "
                "are quantized, and it selects none of those"
            )
    by_name = Config().layers_for(graph, entry, selections)
    return WeightsOnly(type, {name: precision.type for name, precision in by_name.items()})


def _selections(layers: Any, per_channel: bool, known: Sequence[str]) -> Selections:
    if layers is None:
        return ()
    if not isinstance(layers, Mapping):
        raise JaxrtError('`layers` takes {selector: type}, such as {"SOFTMAX": "int16"}')
    types = {selector: type_named(word, known, "layer type") for selector, word in layers.items()}
    return tuple((s, Precision(type, per_channel or type is TensorType.INT16)) for s, type in types.items())
