"""Convert the schema's small tables, such as an operator's options, to and from plain dictionaries."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from ..graph import TensorType
from .bindings import circle
from .verifier import Damage

_ENUMERATION_OF = {
    "fused_activation_function": "ActivationFunctionType",
    "padding": "Padding",
    "weights_format": "FullyConnectedOptionsWeightsFormat",
    "kernel_type": "LSTMKernelType",
    "MirrorPadOptions.mode": "MirrorPadMode",
    "RoPEOptions.mode": "RoPEMode",
}
# No schema has added to these in years, so another value is damage, and must not pass for the default.
_CLOSED_ENUMERATIONS = {"fused_activation_function", "padding", "kernel_type", "mode"}
_TYPE_FIELDS = {
    "output_type",
    "out_type",
    "idx_out_type",
    "in_data_type",
    "out_data_type",
    "quantized_bias_type",
    "VariantSubType.type",
}


@cache
def codes_of(enumeration: str) -> dict[str, int]:
    members = vars(getattr(getattr(circle, enumeration), enumeration))
    return {name: code for name, code in members.items() if not name.startswith("_")}


@cache
def names_of(enumeration: str) -> dict[int, str]:
    return {code: name for name, code in codes_of(enumeration).items()}


def accessor_class(table: str) -> Any:
    return getattr(getattr(circle, table), table)


def table_class(table: str) -> Any:
    return getattr(getattr(circle, table), f"{table}T")


def decode_text(raw: bytes | None) -> str:
    """Bytes that are not UTF-8 still survive saving."""
    return (raw or b"").decode(errors="surrogateescape")


def encode_text(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


@cache
def _attributes(table: str) -> dict[str, str]:
    """{our snake-case field: the bindings' camel-case attribute}"""
    return {re.sub("([A-Z])", r"_\1", name).lower(): name for name in vars(table_class(table)())}


def _meanings(table: str, field: str, type_codes: Mapping[TensorType, int]) -> dict[int, Any]:
    """What each code of an enumerated field stands for. Empty for a plain number."""
    if {field, f"{table}.{field}"} & _TYPE_FIELDS:
        return {code: type for type, code in type_codes.items()}
    enumeration = _ENUMERATION_OF.get(field) or _ENUMERATION_OF.get(f"{table}.{field}")
    return names_of(enumeration) if enumeration else {}


def to_fields(table: str, unpacked: Any, type_codes: Mapping[TensorType, int]) -> dict[str, Any]:
    fields = {}
    for field, attribute in _attributes(table).items():
        value = getattr(unpacked, attribute)
        if isinstance(value, np.ndarray):
            value = tuple(value.tolist())
        elif isinstance(value, bytes):
            value = decode_text(value)
        elif isinstance(value, int):
            meanings = _meanings(table, field, type_codes)
            if meanings and value not in meanings and field in _CLOSED_ENUMERATIONS:
                raise Damage(f"its option {field} is {value}, expected 0 to {max(meanings)}")
            value = meanings.get(value, value)
        fields[field] = value
    return fields


def from_fields(table: str, fields: Mapping[str, Any], type_codes: Mapping[TensorType, int]) -> Any:
    unpacked = table_class(table)()
    for field, value in fields.items():
        codes = {meaning: code for code, meaning in _meanings(table, field, type_codes).items()}
        if isinstance(value, tuple):
            value = list(value)
        elif codes and not isinstance(value, int | None):
            value = codes[value]
        elif isinstance(value, str):
            value = encode_text(value)
        setattr(unpacked, _attributes(table)[field], value)
    return unpacked
