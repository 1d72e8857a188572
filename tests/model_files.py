"""Small sound models that use every part of the file format, for tests that damage them."""

import io
import json
import zipfile
from dataclasses import replace
from unittest import mock

import flatbuffers
import numpy as np
from builder import Builder
from circle_schema import circle
from flatbuffers import flexbuffers

from jaxrt.circle import serialize_graph, writer
from jaxrt.graph import Metadata, Quantization, Signature, TensorType
from jaxrt.graph.storage import SparseLevel, Sparsity


def unpack(contents):
    return circle.Model.ModelT.InitFromPackedBuf(contents)


def pack(model, identifier=b"CIR0"):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=identifier)
    return bytes(builder.Output())


def raw(*parts):
    return np.frombuffer(b"".join(np.asarray(part).tobytes() for part in parts), np.uint8)


def zipped(members, method=zipfile.ZIP_DEFLATED, after=b""):
    file = io.BytesIO(after)
    with zipfile.ZipFile(file, "a") as archive:
        for name, contents in members.items():
            archive.writestr(
                name if isinstance(name, zipfile.ZipInfo) else zipfile.ZipInfo(name), contents, method
            )
    return file.getvalue()


def manifest(*models):
    return json.dumps({"major-version": "1", "models": models, "model-types": ["circle"]}).encode()


def _ramp(*shape, dtype=np.float32):
    return (np.arange(np.prod(shape)).reshape(shape) % 7 - 3).astype(dtype)


def network():
    b = Builder()
    x = b.input((-1, 4, 4, 2), name="image")
    window = {"stride_h": 1, "stride_w": 1}
    inputs = [x, b.constant(_ramp(3, 2, 2, 2), name="filter"), _ramp(3)]
    y = b.op("CONV_2D", inputs, "Conv2DOptions", out=b.tensor((1, 4, 4, 3)), **window)
    window |= {"padding": "VALID", "filter_height": 3, "filter_width": 3}
    y = b.op("MAX_POOL_2D", [y], "Pool2DOptions", out=b.tensor((1, 2, 2, 3)), **window)
    y = b.op("RESHAPE", [y, np.int32([-1, 12])], "ReshapeOptions", out=b.tensor((1, 12)), new_shape=(-1, 12))
    y = b.op("SOFTMAX", [y], "SoftmaxOptions", out=b.tensor((1, 12), name="scores"), beta=1.0)
    signature = Signature("serve", 0, (("image", x),), (("scores", y),))
    return b.graph(y, signatures=(signature,), metadata=(Metadata("note", raw(1)),), description="a network")


def quantized():
    b = Builder()

    def activation(*shape):
        return b.tensor(shape, np.int8, quantization=Quantization((0.5,), (-3,), (-1.0,), (1.0,)))

    channels = Quantization((0.5, 0.25, 2.0), (0, 0, 0))
    x = b.op("QUANTIZE", [b.input((1, 4))], out=activation(1, 4))
    weights = b.constant(_ramp(3, 4, dtype=np.int8), quantization=channels)
    bias = b.constant(_ramp(3, dtype=np.int32), quantization=replace(channels, scale=(0.25, 0.125, 1.0)))
    y = b.op("FULLY_CONNECTED", [x, weights, bias], "FullyConnectedOptions", out=activation(1, 3))
    y = b.op("ADD", [y, y], "AddOptions", out=activation(1, 3), fused_activation_function="RELU")
    y = b.op("DEQUANTIZE", [y], out=b.tensor((1, 3)))
    blocks = {"scales": b.constant(np.float16([[1], [2]])), "zero_points": -1, "block_size": 3}
    table = Quantization(details_type="BlockwiseQuantization", details=blocks)
    weights = b.constant(_ramp(2, 3), TensorType.INT4, quantization=table)
    return b.graph(b.op("FULLY_CONNECTED", [y, weights, None], "FullyConnectedOptions", out=b.tensor((1, 2))))


def control_flow():
    b, test, body = Builder(), Builder(), Builder()
    below = test.op("LESS", [test.input((1,)), np.float32([20])], out=test.tensor((1,), bool))
    grown = body.op("ADD", [body.input((1,)), np.float32([7])], "AddOptions", out=body.tensor((1,)))
    calls = {"cond_subgraph_index": 1, "body_subgraph_index": 2}
    y = b.op("WHILE", [b.input((1,))], "WhileOptions", out=b.tensor((1,)), **calls)
    calls = {"then_subgraph_index": 2, "else_subgraph_index": 2}
    y = b.op("IF", [b.input((1,), bool), y], "IfOptions", out=b.tensor((1,)), **calls)
    return b.graph(y, others=[test.subgraph(below), body.subgraph(grown)])


ROWS = SparseLevel(True, segments=np.uint8([0, 1, 2]), indices=np.int32([1, 0]))
BLOCK_SPARSE = Sparsity((0, 1, 2), (1,), (SparseLevel(False, 2), ROWS, SparseLevel(False, 2)))


def rare_parts():
    """Sparse data, strings, a variable and a custom operator's options."""
    b = Builder()
    sparse = b.tensor((2, 4), name="sparse", raw=raw(np.float32([1, 2, 3, 4])), sparsity=BLOCK_SPARSE)
    b.tensor((2,), TensorType.STRING, raw=raw(np.int32([2, 16, 18, 21]), np.frombuffer(b"hiyou", np.uint8)))
    b.tensor((), TensorType.VARIANT, variant_tensors=({"shape": (2,), "type": TensorType.INT32},))
    dense = b.op("DENSIFY", [sparse], "DensifyOptions", out=b.tensor((2, 4)))
    y = b.op("ADD", [b.input((2, 4)), b.tensor((2, 4), is_variable=True)], "AddOptions", out=b.tensor((2, 4)))
    options = flexbuffers.Dumps({"adj_x": False, "adj_y": True, "more": [1.5, "text", {"deep": [1, 2]}]})
    y = b.op("CUSTOM:BatchMatMulV2", [y, dense], out=b.tensor((2, 2)), custom_options=bytes(options))
    return b.graph(b.op("CAST", [y], "CastOptions", out=b.tensor((2, 2), np.int32)))


def model_files():
    graphs = [network(), quantized(), control_flow(), rare_parts()]
    files = [serialize_graph(graph, tflite=tflite) for graph in graphs for tflite in (False, True)]
    with mock.patch.object(writer, "INLINE_LIMIT", 0):
        files.append(serialize_graph(network()))
    return [*files, zipped({"labels.txt": "cat\ndog\n" * 9}, after=files[1])]
