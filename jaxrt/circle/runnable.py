"""Refuse to save as .tflite a quantized model whose types LiteRT has no kernels for."""

from ..errors import UnsupportedError, quoted
from ..graph import Graph, Operator, Subgraph, Tensor, TensorType
from ..graph.kinds import TABLE_POSITION, kinds

INT4, INT8, INT16, UINT8 = TensorType.INT4, TensorType.INT8, TensorType.INT16, TensorType.UINT8
_DATA_POSITION = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 0, "FULLY_CONNECTED": 0, "TRANSPOSE_CONV": 2}
_FILTER_TYPES = {
    UINT8: (UINT8,),
    INT8: (INT8, INT4),
    INT16: (INT8, INT4),
    TensorType.FLOAT32: (UINT8, INT8, INT4),
}
_ONLY_FLOAT = kinds(
    "ADD_N CEIL COS CUMSUM FLOOR LOCAL_RESPONSE_NORMALIZATION POW ROUND SIGN SIN SQUARE ZEROS_LIKE"
)
_MISSING = {
    INT8: _ONLY_FLOAT,
    UINT8: _ONLY_FLOAT | kinds("ABS BATCH_MATMUL ELU EXP LOG NEG REDUCE_PROD RSQRT SQRT SQUARED_DIFFERENCE"),
    INT16: _ONLY_FLOAT
    | kinds(
        """ARG_MAX ARG_MIN DEPTH_TO_SPACE ELU HARD_SWISH L2_NORMALIZATION LOG_SOFTMAX RELU_0_TO_1
        RELU_N1_TO_1 SPACE_TO_DEPTH SQUARED_DIFFERENCE"""
    ),
}


def check_litert_can_run(graph: Graph) -> None:
    is_as_read = bool(graph.operator_codes)
    for subgraph in graph.subgraphs:
        for op in subgraph.operators:
            inputs = {p: subgraph.tensors[index] for p, index in enumerate(op.inputs) if index >= 0}
            if not op.outputs:
                continue
            output = subgraph.tensors[op.outputs[0]]
            if lack := (
                _lack(op, inputs, output, is_as_read)
                or _lack_for_lookup(op, inputs, output)
                or _lack_for_blocks(op, inputs, output, subgraph)
            ):
                raise UnsupportedError(
                    f"LiteRT has no kernel for {op.label} {lack}, which writes "
                    f"{quoted(output.name)}. Save this model as .circle, or "
                    "quantize the float model for TFLite: to a .tflite output with no --dtype, or with "
                    '--dtype int8 (in Python, target="tflite").'
                )


def _lack(op: Operator, inputs: dict[int, Tensor], output: Tensor, is_as_read: bool) -> str | None:
    quantized = [tensor for tensor in inputs.values() if tensor.is_quantized]
    if op.kind in _DATA_POSITION and 1 in inputs and inputs[1].is_quantized:
        data, filter = inputs.get(_DATA_POSITION[op.kind], output), inputs[1]
        types = _FILTER_TYPES.get(data.type, (filter.type,))
        lacks_int4 = op.kind == "TRANSPOSE_CONV" or (op.kind == "DEPTHWISE_CONV_2D" and data.type.is_float)
        if filter.type not in types or (filter.type is INT4 and lacks_int4):
            return f"on {data.type} with {filter.type} weights"
        # ONE's tools write such .tflite files themselves, and a file that was read can be saved again.
        is_known = is_as_read and op.kind == "DEPTHWISE_CONV_2D"
        if filter.type is UINT8 and _has_channels(filter) and not is_known:
            return "with uint8 weights by channel"
    elif op.kind in ("PRELU", "GATHER") and output.is_quantized and any(map(_has_channels, quantized)):
        return "with a scale for each channel"
    elif op.kind == "QUANTIZE" and quantized and (quantized[0].type, output.type) == (INT16, UINT8):
        return "from int16 to uint8"
    elif quantized and op.kind in _MISSING.get(quantized[0].type, ()):
        return f"on {quantized[0].type}"
    return None


def _lack_for_lookup(op: Operator, inputs: dict[int, Tensor], output: Tensor) -> str | None:
    """GATHER would copy the stored integers without a word. EMBEDDING_LOOKUP can decode them to floats."""
    table = inputs.get(TABLE_POSITION.get(op.kind, -1))
    if table is None or not table.is_quantized or table.dtype == output.dtype:
        return None
    is_decoded = op.kind == "EMBEDDING_LOOKUP" and output.type.is_float
    return None if is_decoded else f"from {table.type} to {output.type}"


def _lack_for_blocks(
    op: Operator, inputs: dict[int, Tensor], output: Tensor, subgraph: Subgraph
) -> str | None:
    for position, tensor in inputs.items():
        if not tensor.quantization or tensor.quantization.details_type != "BlockwiseQuantization":
            continue
        scales, zero_points = (tensor.quantization.details[name] for name in ("scales", "zero_points"))
        if op.kind in _DATA_POSITION or op.kind in TABLE_POSITION or op.kind == "DEQUANTIZE":
            has_kernel = op.kind in ("FULLY_CONNECTED", "EMBEDDING_LOOKUP") and position == 1
            if not (has_kernel and tensor.type is INT4 and output.type.is_float):
                return f"on {output.type} with blockwise {tensor.type} weights"
            if subgraph.tensors[scales].type is not TensorType.FLOAT16:
                return f"with {subgraph.tensors[scales].type} scales for its blocks"
            if zero_points >= 0 and subgraph.tensors[zero_points].data.any():
                return "with zero points for its blocks"
    return None


def _has_channels(tensor: Tensor) -> bool:
    return tensor.quantization is not None and len(tensor.quantization.scale) > 1
