"""Give wider types to the cheap operators, and to the layers that lose most, within a scheme's share."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

from ...graph.edit.draft import Draft, Op, floats
from ...quantization.embeddings import embedding_of, heads
from ...quantization.scales import INT4, INT8, INT16, UINT4, UINT8
from ...quantization.schemes import WIDE
from ...quantization.settings import Precision, Settings, WeightsOnly
from ..layers import is_layer, multiply_adds
from ..scaling.widening import WIDE_SHARE

Types = TypeVar("Types", Settings, WeightsOnly)
_BYTES = {INT4: INT8, UINT4: UINT8}
_PRODUCT_NOISE = 1e-2  # what attention is taken to lose in 8 bits
_LEAST_NOISE = 1e-4


def activation_bits(types: Settings | WeightsOnly) -> int | None:
    return 8 * types.default.type.dtype.itemsize if isinstance(types, Settings) else None


def with_byte_weights(types: Types, layers: Iterable[Op]) -> Types:
    """4-bit weights become 8-bit ones. As below, what the user has set apart stays."""
    names = [op.outputs[0].name for op in layers]
    if isinstance(types, WeightsOnly):
        return replace(
            types, layers=dict.fromkeys(names if types.type in _BYTES else (), INT8) | {**types.layers}
        )
    weights = _BYTES.get(types.default.weights)
    return _with(types, names, replace(types.default, weights=weights)) if weights else types


def with_wide(types: Types, ops: Iterable[Op]) -> Types:
    """16-bit activations in place of 8, or else 8-bit weights in place of 4."""
    if isinstance(types, WeightsOnly) or activation_bits(types) == 16:
        return with_byte_weights(types, ops)
    ops, wide = list(ops), WIDE[types.default.target]
    tables = [op.outputs[0].name for op in ops if embedding_of(op) and wide.target == "circle"]
    types = _with(types, tables, Precision(INT16, weights=UINT8))
    return _with(types, [value.name for op in ops for value in op.outputs], wide)


def _with(types: Settings, names: Iterable[str], precision: Precision) -> Settings:
    return replace(types, layers=dict.fromkeys(names, precision) | {**types.layers})


def cheap_operators(draft: Draft) -> list[Op]:
    return [op for op in draft.operators() if floats(op.operands) and not multiply_adds(op)]


def worth_widening(
    draft: Draft, types: Settings | WeightsOnly, noises: Mapping[Op, float], bridges: Collection[Op]
) -> set[Op]:
    """Those that gain most for their multiply-adds. The output head is no part of the share."""
    default = types.type if isinstance(types, WeightsOnly) else types.default.weights
    if activation_bits(types) != 8 and default not in _BYTES:
        return set()
    left_out = heads(draft)
    work = {op: count for op in draft.operators() if (count := multiply_adds(op)) and op not in left_out}
    products = [op for op in work if not is_layer(op)]
    is_free = {op: op.outputs[0].name not in types.layers for op in work}
    spent = {op for op in work if is_layer(op) and not is_free[op] and _differs(op, types)} | {*bridges}
    if activation_bits(types) == 8:
        noises = {**noises, **dict.fromkeys(products, _PRODUCT_NOISE)}
    else:
        spent.update(products)
    budget, chosen = WIDE_SHARE * sum(work.values()) - sum(work.get(op, 0) for op in spent), set()
    candidates = [op for op in work if is_free[op] and op not in spent and noises.get(op, 0) > _LEAST_NOISE]
    for op in sorted(candidates, key=lambda op: -noises[op] / work[op]):
        if work[op] <= budget:
            chosen.add(op)
            budget -= work[op]
    return chosen


def _differs(op: Op, types: Settings | WeightsOnly) -> bool:
    name = op.outputs[0].name
    if isinstance(types, WeightsOnly):
        return types.layers[name] is not types.type
    return replace(types.layers[name], per_channel=types.default.per_channel) != types.default
