"""The bytes of a Circle or TFLite file to a Graph. Weights stay views of those bytes."""

import io
import mmap
import zipfile
from typing import Any

import numpy as np
from circle_schema import circle
from flatbuffers import number_types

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
from .dialects import CIRCLE, DATA_FORMAT_SLOT, EXTENDED_CODE, EXTERNAL_BUFFER_SLOT, TFLITE, Dialect
from .tables import DECODING_ERRORS, decode_text, names_of, table_class, to_fields

Contents = bytes | mmap.mmap
Buffers = list[np.ndarray | None]
_ZIP_END = b"PK\x05\x06"


def dialect_of(contents: Contents) -> Dialect | None:
    return next((d for d in (CIRCLE, TFLITE) if contents[4:8] == d.identifier), None)


def parse_graph(contents: Contents) -> Graph:
    dialect = dialect_of(contents)
    if dialect is None:
        raise ModelError("not a Circle or TFLite model: bytes 4 to 7 should be CIR0 or TFL3")
    try:
        graph = _graph(circle.Model.Model.GetRootAs(contents, 0), contents, dialect)
    except DECODING_ERRORS as error:
        raise ModelError(f"the {dialect.name} file is truncated or damaged ({error})") from error
    validate(graph)
    return graph


def _each(table: Any, vector: str) -> list[Any]:
    """The tables in a vector; an absent vector is empty."""
    return [getattr(table, vector)(i) for i in range(getattr(table, f"{vector}Length")())]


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
        raise ModelError(f"the file refers to {noun} {index}, but has only {len(items)}")
    return items[index]


def _graph(model: Any, contents: Contents, dialect: Dialect) -> Graph:
    buffers = [_buffer(buffer, contents) for buffer in _each(model, "Buffers")] or [None]
    codes = [_operator_code(code, dialect) for code in _each(model, "OperatorCodes")]
    subgraphs = tuple(_subgraph(s, codes, buffers, contents, dialect) for s in _each(model, "Subgraphs"))
    metadata = tuple(
        Metadata(decode_text(entry.Name()), _item(buffers, entry.Buffer(), "buffer"), entry.Buffer())
        for entry in _each(model, "Metadata")
    )
    owned = {t.buffer for s in subgraphs for t in s.tensors} | {entry.buffer for entry in metadata}
    return Graph(
        subgraphs=subgraphs,
        signatures=tuple(_signature(signature) for signature in _each(model, "SignatureDefs")),
        metadata=metadata,
        description=_optional_text(model.Description()),
        version=model.Version() if dialect is CIRCLE else 0,
        operator_codes=tuple(codes),
        buffer_count=len(buffers),
        loose_buffers={i: raw for i, raw in enumerate(buffers) if raw is not None and i not in owned},
        metadata_buffers=_numbers(model, "MetadataBuffer"),
        trailer=_appended_archive(contents),
    )


def _appended_archive(contents: Contents) -> bytes:
    """TFLite's metadata tools append label files to a model as a zip archive."""
    if contents[-22:-18] != _ZIP_END:
        return b""
    try:
        with zipfile.ZipFile(io.BytesIO(contents)) as archive:
            return contents[min(member.header_offset for member in archive.infolist()) :]
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return b""


def _outside(contents: Contents, offset: int, size: int) -> np.ndarray:
    """Bytes stored past the flatbuffer, as models over 2 GB have them."""
    if offset == 1 or offset + size > len(contents):
        raise ModelError(f"the file is unfinished or truncated: it lacks {size} bytes at offset {offset}")
    return np.frombuffer(contents, np.uint8, size, offset)


def _buffer(buffer: Any, contents: Contents) -> np.ndarray | None:
    if buffer.Offset() and buffer.Size():
        return _outside(contents, buffer.Offset(), buffer.Size())
    return buffer.DataAsNumpy() if buffer.DataLength() else None


def _operator_code(code: Any, dialect: Dialect) -> OperatorCode:
    short, full = code.DeprecatedBuiltinCode(), code.BuiltinCode()
    # Circle's own operators are negative, so TFLite's rule would turn those of schema 0.3 into ADD.
    number = max(short, full) if dialect is TFLITE else full if short == EXTENDED_CODE else short
    if number == -1:
        raise ModelError("the file holds the invalid operator code -1")
    kind = names_of("BuiltinOperator").get(number, f"BUILTIN_{number}")
    return OperatorCode(kind, _optional_text(code.CustomCode()), code.Version())


def _subgraph(
    subgraph: Any, codes: list[OperatorCode], buffers: Buffers, contents: Contents, dialect: Dialect
) -> Subgraph:
    return Subgraph(
        tensors=tuple(_tensor(tensor, buffers, dialect) for tensor in _each(subgraph, "Tensors")),
        operators=tuple(_operator(op, codes, contents, dialect) for op in _each(subgraph, "Operators")),
        inputs=_numbers(subgraph, "Inputs"),
        outputs=_numbers(subgraph, "Outputs"),
        name=_optional_text(subgraph.Name()),
        data_format=_slot(subgraph, DATA_FORMAT_SLOT, number_types.Int8Flags, 0) if dialect is CIRCLE else 0,
        debug_metadata_index=_slot(subgraph, dialect.debug_index_slot, number_types.Int32Flags, -1),
    )


def _tensor(tensor: Any, buffers: Buffers, dialect: Dialect) -> Tensor:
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
        quantization=_quantization(tensor.Quantization(), name, dialect),
        shape_signature=None if tensor.ShapeSignatureIsNone() else _numbers(tensor, "ShapeSignature"),
        is_variable=tensor.IsVariable(),
        sparsity=_sparsity(tensor.Sparsity()),
        buffer=tensor.Buffer(),
        has_shape=not tensor.ShapeIsNone(),
        has_rank=tensor.HasRank(),
        compression=tensor.CompressionType() if dialect is CIRCLE else 0,
        variant_tensors=tuple(
            _fields("VariantSubType", variant._tab, dialect) for variant in _each(tensor, "VariantTensors")
        ),
    )


def _fields(table: str, position: Any, dialect: Dialect) -> dict[str, Any]:
    if position is None:
        return {}
    return to_fields(table, table_class(table).InitFromBuf(position.Bytes, position.Pos), dialect.type_codes)


def _quantization(table: Any, tensor_name: str, dialect: Dialect) -> Quantization | None:
    if table is None:
        return None
    tag = table.DetailsType()
    details_type = next((name for name, known in dialect.details_tags.items() if known == tag), None)
    if tag and details_type is None:
        raise UnsupportedError(
            f"tensor {quoted(tensor_name)} has {dialect.name} quantization form {tag}, unknown to Circle 0.10"
        )
    return Quantization(
        scale=_numbers(table, "Scale"),
        zero_point=_numbers(table, "ZeroPoint"),
        min=_numbers(table, "Min"),
        max=_numbers(table, "Max"),
        axis=table.QuantizedDimension(),
        details_type=details_type,
        details=_fields(details_type, table.Details(), dialect) if details_type else {},
    )


def _sparsity(table: Any) -> Sparsity | None:
    if table is None:
        return None
    dimensions = [table_class("DimensionMetadata").InitFromObj(d) for d in _each(table, "DimMetadata")]
    levels = tuple(
        SparseLevel(
            compressed=bool(dimension.format),
            dense_size=dimension.denseSize,
            segments=dimension.arraySegments and dimension.arraySegments.values,
            indices=dimension.arrayIndices and dimension.arrayIndices.values,
        )
        for dimension in dimensions
    )
    return Sparsity(_numbers(table, "TraversalOrder"), _numbers(table, "BlockMap"), levels)


def _options(operator: Any, dialect: Dialect) -> tuple[str | None, dict[str, Any]]:
    for union in ("BuiltinOptions", "BuiltinOptions2"):
        if tag := getattr(operator, f"{union}Type")():
            if tag not in names_of(union):
                return f"{union} {tag}", {}  # from a newer schema: described, but neither run nor saved
            table = names_of(union)[tag]
            return table, _fields(table, getattr(operator, union)(), dialect)
    return None, {}


def _operator(operator: Any, codes: list[OperatorCode], contents: Contents, dialect: Dialect) -> Operator:
    code = _item(codes, operator.OpcodeIndex(), "operator code")
    options_type, options = _options(operator, dialect)
    custom = None if operator.CustomOptionsIsNone() else operator.CustomOptionsAsNumpy()
    if operator.LargeCustomOptionsOffset():
        custom = _outside(contents, operator.LargeCustomOptionsOffset(), operator.LargeCustomOptionsSize())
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


def _signature(signature: Any) -> Signature:
    def pairs(vector: str) -> tuple[tuple[str, int], ...]:
        return tuple((decode_text(entry.Name()), entry.TensorIndex()) for entry in _each(signature, vector))

    key = decode_text(signature.SignatureKey())
    return Signature(key, signature.SubgraphIndex(), pairs("Inputs"), pairs("Outputs"))
