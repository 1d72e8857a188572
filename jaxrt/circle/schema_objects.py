"""Turn a Graph into the objects that the schema's bindings pack, keeping the file's numbering."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np

from ..graph import Graph, Operator, OperatorCode, Quantization, Signature, Subgraph, Tensor
from ..graph.storage import Sparsity
from .bindings import circle
from .dialects import CIRCLE, DATA_FORMAT_SLOT, EXTENDED_CODE, TFLITE_VERSION, Dialect
from .tables import codes_of, encode_text, from_fields, table_class

ALIGNMENT = 16


@dataclass
class BufferData:
    """Bytes that are written once, however many buffers hold them."""

    raw: np.ndarray
    offset: int = 0  # in the file, if they go behind the flatbuffer
    vector: int | None = None  # in the builder, once they are in it


class _Buffer:
    """Packs like the bindings' buffer, but aligns the data so that readers can use it in place."""

    def __init__(self, data: BufferData | None) -> None:
        self.data = data

    def Pack(self, builder: flatbuffers.Builder) -> int:
        data = self.data
        if data and not data.offset and data.vector is None:
            builder.Prep(ALIGNMENT, data.raw.size)
            data.vector = builder.CreateNumpyVector(data.raw)
        circle.Buffer.Start(builder)
        if data and data.offset:
            circle.Buffer.AddOffset(builder, data.offset)
            circle.Buffer.AddSize(builder, data.raw.size)
        elif data:
            circle.Buffer.AddData(builder, data.vector)
        return circle.Buffer.End(builder)


class _Numbering:
    """Gives buffers and operator codes the indices that they were read with, where those still fit."""

    def __init__(self, graph: Graph) -> None:
        self.buffers: dict[int, np.ndarray | None] = {0: None, **graph.loose_buffers}
        self.buffer_count = graph.buffer_count
        self.codes = list(graph.operator_codes)

    def buffer(self, raw: np.ndarray | None, wanted: int) -> int:
        if wanted >= self.buffer_count or self.buffers.setdefault(wanted, raw) is not raw:
            wanted = self.buffer_count
            self.buffers[wanted] = raw
            self.buffer_count += 1
        return wanted

    def code(self, operator: Operator) -> int:
        code, wanted = operator.code, operator.code_index
        if wanted is not None and self.codes[wanted : wanted + 1] == [code]:
            return wanted
        if code not in self.codes:
            self.codes.append(code)
        return self.codes.index(code)


def _table(table: str, **attributes: Any) -> Any:
    unpacked = table_class(table)()
    vars(unpacked).update(attributes)
    return unpacked


def _vector(values: Sequence[Any], dtype: type) -> np.ndarray | None:
    return np.array(values, dtype) if len(values) else None


def _optional_text(text: str | None) -> bytes | None:
    return None if text is None else encode_text(text)


def model_table(graph: Graph, dialect: Dialect) -> tuple[Any, list[BufferData]]:
    """The root table, and the bytes that its buffers hold."""
    numbering = _Numbering(graph)
    subgraphs = [_Subgraph(subgraph, numbering, dialect) for subgraph in graph.subgraphs]
    metadata = [
        _table("Metadata", name=encode_text(entry.name), buffer=numbering.buffer(entry.raw, entry.buffer))
        for entry in graph.metadata
    ]
    raws = [numbering.buffers.get(index) for index in range(numbering.buffer_count)]
    stored = {id(raw): BufferData(raw) for raw in raws if raw is not None}
    buffers = [_Buffer(stored.get(id(raw))) for raw in raws]
    model = _table(
        "Model",
        version=graph.version if dialect is CIRCLE else TFLITE_VERSION,
        operatorCodes=[_operator_code(code, dialect) for code in numbering.codes],
        subgraphs=subgraphs,
        description=_optional_text(graph.description),
        buffers=buffers,
        metadataBuffer=_vector(graph.metadata_buffers, np.int32),
        metadata=metadata or None,
        signatureDefs=[_signature(signature) for signature in graph.signatures] or None,
    )
    return model, list(stored.values())


def code_number(kind: str) -> int:
    known = codes_of("BuiltinOperator")
    return known[kind] if kind in known else int(kind.removeprefix("BUILTIN_"))


def _operator_code(code: OperatorCode, dialect: Dialect) -> Any:
    number = code_number(code.kind)
    # TICO writes version 1 of BROADCAST_TO, which LiteRT refuses to load.
    is_too_old = dialect is not CIRCLE and (code.kind, code.version) == ("BROADCAST_TO", 1)
    return _table(
        "OperatorCode",
        deprecatedBuiltinCode=min(number, EXTENDED_CODE),
        builtinCode=number,
        customCode=_optional_text(code.custom_code),
        version=2 if is_too_old else code.version,
    )


class _Subgraph:
    """Packs like the bindings' subgraph, but with the last slots as the dialect has them."""

    def __init__(self, subgraph: Subgraph, numbering: _Numbering, dialect: Dialect) -> None:
        self.subgraph, self.dialect = subgraph, dialect
        self.tensors = [_tensor(tensor, numbering, dialect) for tensor in subgraph.tensors]
        self.operators = [_operator(operator, numbering, dialect) for operator in subgraph.operators]

    def Pack(self, builder: flatbuffers.Builder) -> int:
        def tables(unpacked: list[Any]) -> int:
            offsets = [table.Pack(builder) for table in unpacked]
            builder.StartVector(4, len(offsets), 4)
            for offset in reversed(offsets):
                builder.PrependUOffsetTRelative(offset)
            return builder.EndVector()

        subgraph, schema = self.subgraph, circle.SubGraph
        fields = {
            schema.AddTensors: tables(self.tensors),
            schema.AddInputs: builder.CreateNumpyVector(np.array(subgraph.inputs, np.int32)),
            schema.AddOutputs: builder.CreateNumpyVector(np.array(subgraph.outputs, np.int32)),
            schema.AddOperators: tables(self.operators),
        }
        if subgraph.name is not None:
            fields[schema.AddName] = builder.CreateString(encode_text(subgraph.name))
        schema.Start(builder)
        for add, offset in fields.items():
            add(builder, offset)
        if self.dialect is CIRCLE:
            builder.PrependInt8Slot(DATA_FORMAT_SLOT, subgraph.data_format, 0)
        builder.PrependInt32Slot(self.dialect.debug_index_slot, subgraph.debug_metadata_index, -1)
        return schema.End(builder)


def _tensor(tensor: Tensor, numbering: _Numbering, dialect: Dialect) -> Any:
    variants = [from_fields("VariantSubType", v, dialect.type_codes) for v in tensor.variant_tensors]
    return _table(
        "Tensor",
        shape=np.array(tensor.shape, np.int32) if tensor.has_shape or tensor.shape else None,
        type=dialect.type_codes[tensor.type],
        buffer=numbering.buffer(tensor.raw, tensor.buffer),
        name=encode_text(tensor.name),
        quantization=tensor.quantization and _quantization(tensor.quantization, dialect),
        isVariable=tensor.is_variable,
        sparsity=tensor.sparsity and _sparsity(tensor.sparsity),
        shapeSignature=None if tensor.shape_signature is None else np.array(tensor.shape_signature, np.int32),
        hasRank=tensor.has_rank,
        variantTensors=variants or None,
        compressionType=tensor.compression,
    )


def _quantization(table: Quantization, dialect: Dialect) -> Any:
    details = table.details_type
    return _table(
        "QuantizationParameters",
        min=_vector(table.min, np.float32),
        max=_vector(table.max, np.float32),
        scale=_vector(table.scale, np.float32),
        zeroPoint=_vector(table.zero_point, np.int64),
        detailsType=dialect.details_tags[details] if details else 0,
        details=from_fields(details, table.details, dialect.type_codes) if details else None,
        quantizedDimension=table.axis,
    )


def _sparsity(sparsity: Sparsity) -> Any:
    dimensions = []
    for level in sparsity.levels:
        fields: dict[str, Any] = {"format": int(level.compressed), "denseSize": level.dense_size}
        for name, values in (("arraySegments", level.segments), ("arrayIndices", level.indices)):
            if values is not None:
                table = f"{values.dtype.name.capitalize()}Vector"
                fields[name] = _table(table, values=values)
                fields[f"{name}Type"] = codes_of("SparseIndexVector")[table]
        dimensions.append(_table("DimensionMetadata", **fields))
    return _table(
        "SparsityParameters",
        traversalOrder=_vector(sparsity.traversal_order, np.int32),
        blockMap=_vector(sparsity.block_map, np.int32),
        dimMetadata=dimensions,
    )


def _operator(operator: Operator, numbering: _Numbering, dialect: Dialect) -> Any:
    options: dict[str, Any] = {}
    if table := operator.options_type:
        suffix = "" if table in codes_of("BuiltinOptions") else "2"
        options[f"builtinOptions{suffix}Type"] = codes_of(f"BuiltinOptions{suffix}")[table]
        if operator.has_options_table or operator.options:
            options[f"builtinOptions{suffix}"] = from_fields(table, operator.options, dialect.type_codes)
    custom = operator.custom_options
    return _table(
        "Operator",
        opcodeIndex=numbering.code(operator),
        inputs=np.array(operator.inputs, np.int32),
        outputs=np.array(operator.outputs, np.int32),
        customOptions=None if custom is None else np.frombuffer(custom, np.uint8),
        customOptionsFormat=operator.custom_options_format,
        mutatingVariableInputs=list(operator.mutating_inputs) or None,
        intermediates=_vector(operator.intermediates, np.int32),
        debugMetadataIndex=operator.debug_metadata_index,
        **options,
    )


def _signature(signature: Signature) -> Any:
    def maps(pairs: tuple[tuple[str, int], ...]) -> list[Any]:
        return [_table("TensorMap", name=encode_text(name), tensorIndex=index) for name, index in pairs]

    return _table(
        "SignatureDef",
        inputs=maps(signature.inputs),
        outputs=maps(signature.outputs),
        signatureKey=encode_text(signature.key),
        subgraphIndex=signature.subgraph,
    )
