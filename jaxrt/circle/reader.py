"""Parse the bytes of a Circle or TFLite file into a Graph, whose weights are views of those bytes."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
from flatbuffers import number_types

from .. import limits
from ..errors import ModelError, UnsupportedError, quoted
from ..graph import (
    Graph,
    Metadata,
    Operator,
    OperatorCode,
    Quantization,
    Signature,
    Subgraph,
    Tensor,
    validate,
)
from ..graph.storage import SparseLevel, Sparsity
from .archives import appended_archive
from .bindings import circle
from .dialects import CIRCLE, DATA_FORMAT_SLOT, EXTENDED_CODE, EXTERNAL_BUFFER_SLOT, TFLITE, Dialect
from .tables import accessor_class, decode_text, names_of, table_class, to_fields
from .verifier import Contents, Damage, Verifier

Buffers = list[np.ndarray | None]
_Item = TypeVar("_Item")
_BUFFER_DATA = 4  # the field's place in the vtable
_LEAST_CODE = -128


def dialect_of(contents: Contents) -> Dialect | None:
    return next((d for d in (CIRCLE, TFLITE) if contents[4:8] == d.identifier), None)


def parse_graph(contents: Contents) -> Graph:
    dialect = dialect_of(contents)
    if dialect is None:
        raise ModelError("not a Circle or TFLite model: bytes 4 to 7 should be CIR0 or TFL3")
    try:
        graph = _graph(Verifier(contents), dialect)
    except Damage as error:
        raise ModelError(f"the {dialect.name} file is truncated or damaged: {error}") from None
    validate(graph, len(contents))
    return graph


def _each(file: Verifier, table: Any, vector: str, noun: str, read: Callable[[Any], _Item]) -> list[_Item]:
    """What `read` makes of each table in a vector; an absent vector is empty."""
    count, items = getattr(table, f"{vector}Length")(), []
    if count:
        file.spend(tables=count)
        limits.require("count", count, f"the number of {noun}s")
    for index in range(count):
        try:
            items.append(read(file.checked(getattr(table, vector)(index))))
        except Damage as error:
            raise Damage(f"{noun} {index}: {error}") from None
    return items


def _numbers(table: Any, vector: str) -> tuple[Any, ...]:
    values = getattr(table, f"{vector}AsNumpy")()
    return tuple(values.tolist()) if isinstance(values, np.ndarray) else ()


def _slot(table: Any, slot: int, flags: Any, default: int) -> int:
    """A scalar field that the bindings lack, or know under another meaning."""
    return int(table._tab.GetSlot(4 + 2 * slot, default, flags))


def _optional_text(raw: bytes | None) -> str | None:
    return None if raw is None else decode_text(raw)


def _item(items: list[Any], index: int, noun: str) -> Any:
    if not 0 <= index < len(items):
        raise Damage(f"it refers to {noun} {index}, but there are only {len(items)}")
    return items[index]


def _graph(file: Verifier, dialect: Dialect) -> Graph:
    model = file.open(circle.Model.Model, file.follow(0))
    buffers = _each(file, model, "Buffers", "buffer", partial(_buffer, file)) or [None]
    codes = _each(file, model, "OperatorCodes", "operator code", partial(_operator_code, dialect))
    subgraphs = _each(file, model, "Subgraphs", "subgraph", partial(_subgraph, file, dialect, codes, buffers))
    metadata = _each(file, model, "Metadata", "metadata item", partial(_metadata, buffers))
    owned = {t.buffer for s in subgraphs for t in s.tensors} | {entry.buffer for entry in metadata}
    return Graph(
        subgraphs=tuple(subgraphs),
        signatures=tuple(_each(file, model, "SignatureDefs", "signature", partial(_signature, file))),
        metadata=tuple(metadata),
        description=_optional_text(model.Description()),
        version=model.Version() if dialect is CIRCLE else 0,
        operator_codes=tuple(codes),
        buffer_count=len(buffers),
        loose_buffers={i: raw for i, raw in enumerate(buffers) if raw is not None and i not in owned},
        metadata_buffers=_numbers(model, "MetadataBuffer"),
        trailer=appended_archive(file.contents),
    )


def _metadata(buffers: Buffers, entry: Any) -> Metadata:
    return Metadata(decode_text(entry.Name()), _item(buffers, entry.Buffer(), "buffer"), entry.Buffer())


def _outside(file: Verifier, offset: int, size: int) -> np.ndarray:
    """Bytes stored past the flatbuffer, as models over 2 GB have them."""
    if offset == 1:
        raise Damage(f"the offset of its {size:,} bytes was never filled in")
    return file.span(offset, size)


def _buffer(file: Verifier, buffer: Any) -> np.ndarray | None:
    if buffer.Offset() and buffer.Size():
        return _outside(file, buffer.Offset(), buffer.Size())
    size = buffer.DataLength()
    return file.span(buffer._tab.Vector(buffer._tab.Offset(_BUFFER_DATA)), size) if size else None


def _operator_code(dialect: Dialect, code: Any) -> OperatorCode:
    short, full = code.DeprecatedBuiltinCode(), code.BuiltinCode()
    # Circle's own operators are negative, so TFLite's rule would turn those of schema 0.3 into ADD.
    number = max(short, full) if dialect is TFLITE else full if short == EXTENDED_CODE else short
    if number == -1 or number < (0 if dialect is TFLITE else _LEAST_CODE):
        raise Damage(f"{number} is invalid")
    kind = names_of("BuiltinOperator").get(number, f"BUILTIN_{number}")
    return OperatorCode(kind, _optional_text(code.CustomCode()), code.Version())


def _subgraph(
    file: Verifier, dialect: Dialect, codes: list[OperatorCode], buffers: Buffers, subgraph: Any
) -> Subgraph:
    tensors = _each(file, subgraph, "Tensors", "tensor", partial(_tensor, file, dialect, buffers))
    operators = _each(file, subgraph, "Operators", "operator", partial(_operator, file, dialect, codes))
    return Subgraph(
        tensors=tuple(tensors),
        operators=tuple(operators),
        inputs=_numbers(subgraph, "Inputs"),
        outputs=_numbers(subgraph, "Outputs"),
        name=_optional_text(subgraph.Name()),
        data_format=_slot(subgraph, DATA_FORMAT_SLOT, number_types.Int8Flags, 0) if dialect is CIRCLE else 0,
        debug_metadata_index=_slot(subgraph, dialect.debug_index_slot, number_types.Int32Flags, -1),
    )


def _tensor(file: Verifier, dialect: Dialect, buffers: Buffers, tensor: Any) -> Tensor:
    name, code = decode_text(tensor.Name()), tensor.Type()
    type = next((type for type, known in dialect.type_codes.items() if known == code), None)
    if type is None:
        raise UnsupportedError(
            f"tensor {quoted(name)} has {dialect.name} type {code}, unknown to Circle 0.10"
        )
    if dialect is TFLITE and _slot(tensor, EXTERNAL_BUFFER_SLOT, number_types.Uint32Flags, 0):
        raise UnsupportedError(f"tensor {quoted(name)} keeps its data in another file; export it inline")
    return Tensor(
        name=name,
        shape=_numbers(tensor, "Shape"),
        type=type,
        raw=_item(buffers, tensor.Buffer(), "buffer"),
        quantization=_quantization(file, dialect, file.checked(tensor.Quantization()), name),
        shape_signature=None if tensor.ShapeSignatureIsNone() else _numbers(tensor, "ShapeSignature"),
        is_variable=tensor.IsVariable(),
        sparsity=_sparsity(file, file.checked(tensor.Sparsity())),
        buffer=tensor.Buffer(),
        has_shape=not tensor.ShapeIsNone(),
        has_rank=tensor.HasRank(),
        compression=tensor.CompressionType() if dialect is CIRCLE else 0,
        variant_tensors=tuple(
            _each(file, tensor, "VariantTensors", "variant", partial(_fields, dialect, "VariantSubType"))
        ),
    )


def _union(file: Verifier, table: str, member: Any) -> Any:
    """The table of that name that a union holds, or None."""
    return member and file.open(accessor_class(table), member.Pos)


def _fields(dialect: Dialect, table: str, accessor: Any) -> dict[str, Any]:
    return to_fields(table, table_class(table).InitFromObj(accessor), dialect.type_codes) if accessor else {}


def _quantization(file: Verifier, dialect: Dialect, table: Any, tensor_name: str) -> Quantization | None:
    if table is None:
        return None
    tag = table.DetailsType()
    details_type = next((name for name, known in dialect.details_tags.items() if known == tag), None)
    if tag and details_type is None:
        raise UnsupportedError(
            f"tensor {quoted(tensor_name)} has {dialect.name} quantization form {tag}, unknown to Circle 0.10"
        )
    details = (
        _fields(dialect, details_type, _union(file, details_type, table.Details())) if details_type else {}
    )
    return Quantization(
        scale=_numbers(table, "Scale"),
        zero_point=_numbers(table, "ZeroPoint"),
        min=_numbers(table, "Min"),
        max=_numbers(table, "Max"),
        axis=table.QuantizedDimension(),
        details_type=details_type,
        details=details,
    )


def _sparsity(file: Verifier, table: Any) -> Sparsity | None:
    if table is None:
        return None
    levels = _each(file, table, "DimMetadata", "sparse level", partial(_sparse_level, file))
    return Sparsity(_numbers(table, "TraversalOrder"), _numbers(table, "BlockMap"), tuple(levels))


def _sparse_level(file: Verifier, level: Any) -> SparseLevel:
    def vector(union: str) -> np.ndarray | None:
        tag = getattr(level, f"{union}Type")()
        if tag not in names_of("SparseIndexVector"):
            raise Damage(f"its vector has the unknown type {tag}")
        table = _union(file, names_of("SparseIndexVector")[tag], getattr(level, union)()) if tag else None
        return None if table is None or table.ValuesIsNone() else table.ValuesAsNumpy()

    return SparseLevel(
        bool(level.Format()), level.DenseSize(), vector("ArraySegments"), vector("ArrayIndices")
    )


def _options(file: Verifier, dialect: Dialect, operator: Any) -> tuple[str | None, dict[str, Any]]:
    for union in ("BuiltinOptions", "BuiltinOptions2"):
        if tag := getattr(operator, f"{union}Type")():
            if tag not in names_of(union):
                return f"{union} {tag}", {}  # from a newer schema: described, but neither run nor saved
            table = names_of(union)[tag]
            return table, _fields(dialect, table, _union(file, table, getattr(operator, union)()))
    return None, {}


def _operator(file: Verifier, dialect: Dialect, codes: list[OperatorCode], operator: Any) -> Operator:
    code = _item(codes, operator.OpcodeIndex(), "operator code")
    try:
        return _operator_of_kind(file, dialect, code, operator)
    except Damage as error:
        raise Damage(f"{code.kind}: {error}") from None


def _operator_of_kind(file: Verifier, dialect: Dialect, code: OperatorCode, operator: Any) -> Operator:
    options_type, options = _options(file, dialect, operator)
    custom = None if operator.CustomOptionsIsNone() else operator.CustomOptionsAsNumpy()
    if operator.LargeCustomOptionsOffset():
        custom = _outside(file, operator.LargeCustomOptionsOffset(), operator.LargeCustomOptionsSize())
        file.spend(size=custom.size)  # each operator gets a copy
    return Operator(
        kind=code.kind,
        inputs=_numbers(operator, "Inputs"),
        outputs=_numbers(operator, "Outputs"),
        options_type=options_type,
        options=options,
        custom_code=code.custom_code,
        custom_options=None if custom is None else custom.tobytes(),
        version=code.version,
        code_index=operator.OpcodeIndex(),
        has_options_table=not options_type or bool(operator.BuiltinOptions() or operator.BuiltinOptions2()),
        custom_options_format=operator.CustomOptionsFormat(),
        intermediates=_numbers(operator, "Intermediates"),
        mutating_inputs=_numbers(operator, "MutatingVariableInputs"),
        debug_metadata_index=operator.DebugMetadataIndex(),
    )


def _signature(file: Verifier, signature: Any) -> Signature:
    def pair(entry: Any) -> tuple[str, int]:
        return decode_text(entry.Name()), entry.TensorIndex()

    def pairs(vector: str) -> tuple[tuple[str, int], ...]:
        return tuple(_each(file, signature, vector, "name", pair))

    key = decode_text(signature.SignatureKey())
    return Signature(key, signature.SubgraphIndex(), pairs("Inputs"), pairs("Outputs"))
