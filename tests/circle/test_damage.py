"""Each kind of damaged or hostile model gives one error that says where the fault is."""

import struct
from dataclasses import replace

import numpy as np
import pytest
from builder import Builder
from circle_schema import circle
from flatbuffers import flexbuffers
from model_files import (
    BLOCK_SPARSE,
    ROWS,
    control_flow,
    model_files,
    network,
    pack,
    quantized,
    rare_parts,
    raw,
    unpack,
    zipped,
)

import jaxrt
from jaxrt import ModelError, UnsupportedError, limits
from jaxrt.circle import custom_options, parse_graph, serialize_graph
from jaxrt.graph import Graph, Operator, Subgraph, Tensor, TensorType, validate

NETWORK = serialize_graph(network())


def changed(graph, path, value):
    """The file of `graph`, with another value at a path such as "subgraphs.0.name"."""
    holder = model = unpack(serialize_graph(graph))
    *steps, last = (
        path.replace("tensor.", "subgraphs.0.tensors.").replace("op.", "subgraphs.0.operators.").split(".")
    )
    for step in steps:
        holder = holder[int(step)] if step.isdigit() else getattr(holder, step)
    assert hasattr(holder, last)
    setattr(holder, last, value)
    return pack(model)


def overwritten(contents, position, format, value):
    contents = bytearray(contents)
    struct.pack_into(format, contents, position, value)
    return bytes(contents)


def repeating(contents, table, place):
    """Every entry of a table's vector of tables made to lead to the first one."""
    contents, start = bytearray(contents), table._tab.Vector(table._tab.Offset(place))
    first = table._tab.Indirect(start)
    for position in range(start, start + 4 * table._tab.VectorLen(table._tab.Offset(place)), 4):
        struct.pack_into("<I", contents, position, first - position)
    return bytes(contents)


def test_a_file_that_is_cut_anywhere_is_refused():
    for contents in (NETWORK, serialize_graph(rare_parts(), tflite=True)):
        for length in range(len(contents) - 4):  # the last bytes may be padding
            with pytest.raises(ModelError):
                parse_graph(contents[:length])


def test_offsets_lengths_and_vtables():
    tensor = circle.Model.Model.GetRootAs(NETWORK).Subgraphs(0).Tensors(1)._tab
    vtable = tensor.Pos - struct.unpack_from("<i", NETWORK, tensor.Pos)[0]
    name, shape = NETWORK.index(b"filter") - 4, tensor.Vector(tensor.Offset(4)) - 4
    for position, format, value, message in [
        (0, "<I", 0, "points at itself"),
        (0, "<I", 13, "no multiple of 4"),
        (name, "<I", 3, "subgraph 0: tensor 1: the string .* does not end where its length says"),
        (name, "<I", 2**31, "tensor 1: a string needs 2,147,483,648 bytes"),
        (shape, "<I", 2**32 - 1, "tensor 1: a vector needs"),
        (tensor.Pos, "<i", tensor.Pos + 8, "tensor 1: a vtable needs 4 bytes at offset -8"),
        (vtable, "<H", 3, "gives its size as 3"),
        (vtable + 4, "<H", 2, "in a table's header"),
        (vtable + 4, "<H", 60_000, "a table needs"),
    ]:
        with pytest.raises(ModelError, match=f"truncated or damaged: .*{message}"):
            parse_graph(overwritten(NETWORK, position, format, value))


@pytest.mark.parametrize(
    ("graph", "path", "value", "message"),
    [
        (network, "tensor.1.buffer", 99, "tensor 1: it refers to buffer 99"),
        (network, "op.1.opcodeIndex", 9, "operator 1: it refers to operator code 9"),
        (network, "op.0.builtinOptions.padding", 2, "operator 0: CONV_2D: its option padding is 2"),
        (network, "op.1.inputs", [-2], r"operator 1 \(MAX_POOL_2D\) refers to tensor -2"),
        (network, "op.0.inputs", [4, 1, 2], r"operator 0 \(CONV_2D\) reads tensor 't4' before"),
        (
            network,
            "tensor.1.shape",
            [3, 2, 2, 3],
            r"operator 0 \(CONV_2D\): constant 'filter' .* expected 144",
        ),
        (network, "tensor.1.shape", [-3, -2, 2, 2], "'filter' has a negative dimension"),
        (network, "tensor.0.shapeSignature", [-2, 4, 4, 2], r"negative dimension: \[-2, 4"),
        (network, "metadata.0.buffer", 99, "metadata item 0: it refers to buffer 99"),
        (network, "metadataBuffer", [99], "metadata buffers refers to buffer 99"),
        (network, "signatureDefs.0.subgraphIndex", 1, "signature 'serve' refers to subgraph 1"),
        (network, "signatureDefs.0.inputs.0.tensorIndex", 99, "signature 'serve' refers to tensor 99"),
        (network, "operatorCodes.0.deprecatedBuiltinCode", -1, "operator code 0: -1 is invalid"),
        (quantized, "tensor.2.quantization.quantizedDimension", 1, "CONNECTED.*3 scales along axis 1"),
        (quantized, "tensor.2.quantization.quantizedDimension", -2, "3 scales along axis -2"),
        (quantized, "tensor.2.quantization.zeroPoint", [0, 0], "3 scales, but 2 zero points"),
        (quantized, "tensor.8.quantization.details.scales", 99, "blockwise .* refers to tensor 99"),
        (quantized, "tensor.8.quantization.details", None, "blockwise .* refers to tensor -1"),
        (control_flow, "op.0.builtinOptions", None, r"operator 0 \(WHILE\) lacks the option cond_subgraph"),
        (control_flow, "op.1.builtinOptions.elseSubgraphIndex", 0, "subgraph 0 calls itself"),
        (control_flow, "op.1.builtinOptions.elseSubgraphIndex", 3, r"1 \(IF\) of subgraph 0 refers to subg"),
        (rare_parts, "tensor.1.shape", [3], "holds 2 strings, expected 3"),
        (rare_parts, "tensor.0.sparsity.dimMetadata.1.arrayIndicesType", 9, "level 1: .* unknown type 9"),
    ],
)
def test_a_wrong_field(graph, path, value, message):
    with pytest.raises(ModelError, match=message):
        parse_graph(changed(graph(), path, value))


def test_data_that_contradicts_its_tensor():
    def refused(message, *tensor, **fields):
        with pytest.raises(ModelError, match=message):
            validate(Graph((Subgraph((Tensor("c", *tensor, **fields),), (), (), ()),)))

    def sparse(message, values=4, shape=(2, 4), rows=ROWS, **changes):
        sparsity = replace(BLOCK_SPARSE, levels=(BLOCK_SPARSE.levels[0], rows, BLOCK_SPARSE.levels[2]))
        refused(message, shape, raw=raw(np.ones(values, "f4")), sparsity=replace(sparsity, **changes))

    sparse("holds 12 bytes, expected 16", values=3)
    sparse("dense level 0 has size 2, expected 3", shape=(3, 4))
    sparse("does not divide into blocks of 2", shape=(2, 5))
    sparse("traversal order", traversal_order=(0, 1, 1))
    sparse("block map", block_map=(-1,))
    sparse("lacks its segments", rows=replace(ROWS, indices=None))
    sparse("2 segments, expected 3", rows=replace(ROWS, segments=np.int32([0, 2])))
    sparse("do not rise", rows=replace(ROWS, segments=np.int32([0, 2**30, 2])))
    sparse("index outside", rows=replace(ROWS, indices=np.int32([-1, 0])))
    sparse("repeats an index", rows=replace(ROWS, segments=np.int32([0, 2, 2]), indices=np.int32([1, 1])))
    refused("number of strings", (1,), TensorType.STRING, raw(np.int32([2**30, 12, 12])))
    refused("out of order", (2,), TensorType.STRING, raw(np.int32([2, 16, 20, 16, 0])))
    refused("variable 'c' .* holds 4 bytes", (2,), raw=raw(np.float32(1)), is_variable=True)
    assert Tensor("", (2,), TensorType.BOOL, raw(np.uint8([2, 0]))).data.view(np.uint8).tolist() == [1, 0]


def test_shared_offsets_cannot_multiply_a_file():
    def model(*tensors, subgraphs=0):
        empty = Subgraph((), (), (), ())
        contents = serialize_graph(Graph((Subgraph(tensors, (), (), ()), *[empty] * subgraphs)))
        return contents, circle.Model.Model.GetRootAs(contents)

    contents, root = model(*[Tensor("", ())] * 200, subgraphs=200)
    with pytest.raises(ModelError, match="overlap"):
        parse_graph(repeating(contents, root, 8))
    contents, root = model(Tensor("n" * 50_000, ()), *[Tensor("", ())] * 200)
    with pytest.raises(ModelError, match="overlap"):
        parse_graph(repeating(contents, root.Subgraphs(0), 4))


def test_buffers_that_share_their_bytes_are_saved_once():
    b = Builder()
    contents = serialize_graph(b.graph(*(b.constant(np.full(10_000, n, np.int8)) for n in range(3))))
    model = unpack(contents)
    for buffer in model.buffers[1:]:
        buffer.data, buffer.offset, buffer.size = None, 1024, 10_000
    saved = serialize_graph(parse_graph(pack(model).ljust(1024, b"\0") + b"\7" * 10_000))
    assert len(saved) < 11_000
    assert [(t.buffer, set(t.data.tolist())) for t in parse_graph(saved).tensors] == [
        (n, {7}) for n in (1, 2, 3)
    ]


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (
            "tensor.4.shape",
            [1] * 33,
            r"operator 1 \(ADD\): the rank of tensor 't4' is 33, .* --limits rank=N",
        ),
        ("tensor.4.shape", [2**20, 2**20], "'t4' .* is 4,398,046,511,104 bytes, .* tensor_bytes=N"),
        ("tensor.4.shape", [0, *[2**30] * 3], "no limit allows"),
        ("tensor.5.shape", [2**15, 2**15], r"the largest is 't5' float32\[32768, 32768\].* expansion=N"),
        ("tensor.0.shape", [2, 2**29], "the largest is 'sparse'.* expansion=N"),
    ],
)
def test_a_small_file_that_declares_something_huge(path, value, message):
    with pytest.raises(UnsupportedError, match=message):
        parse_graph(changed(rare_parts(), path, value))


def test_many_tensors_on_one_buffer_count_each_time():
    tensor = Tensor("c", (2**18,), raw=np.zeros(2**20, np.uint8), buffer=1)
    contents = serialize_graph(Graph((Subgraph((tensor,) * 300, (), (), ()),), buffer_count=2))
    with pytest.raises(UnsupportedError, match="expansion=N"):
        parse_graph(contents)
    with limits.overridden({"expansion": 300}):
        assert len(parse_graph(contents).tensors) == 300


def test_calls_that_nest_or_multiply():
    def chain(depth, calls):
        steps = [
            (Operator("CALL_ONCE", (), (), options={"init_subgraph_index": s + 1}),) for s in range(depth)
        ]
        return Graph(tuple(Subgraph((), step * calls, (), ()) for step in [*steps, ()]))

    validate(chain(32, 1))
    with pytest.raises(UnsupportedError, match=r"calls under subgraph 0 is 33, .* nesting=N"):
        validate(chain(33, 1))
    with pytest.raises(UnsupportedError, match=r"number of operators .* expansion=N"):
        validate(chain(30, 2))
    with limits.overridden({"count": 5}), pytest.raises(UnsupportedError, match="number of tensors"):
        parse_graph(NETWORK)


def test_custom_options():
    def decoded(contents):
        return custom_options(Operator("CUSTOM", (), (), custom_options=bytes(contents)))

    options = {"a": 1, "b": [1.5, "text", {"c": None}], "d": b"\0", "e": True}
    assert decoded(flexbuffers.Dumps(options)) == options
    # Thirty vectors, each of which holds the one before it twice.
    vector = flexbuffers.Type.VECTOR << 2
    doubling = b"a\0" + bytes([2, 0, 0, 0, 0]) + bytes([2, 5, 6, vector, vector]) * 30
    doubling += bytes([1, len(doubling) + 1, 1, 1, 1, 9, vector, 2, flexbuffers.Type.MAP << 2, 1])
    assert len(flexbuffers.GetRoot(doubling).AsMap["a"].AsVector[1].AsVector[0].AsVector) == 2
    circular = doubling.replace(bytes([2, 5, 6]), bytes([2, 0, 1]))
    for contents in (doubling, circular, flexbuffers.Dumps([1]), flexbuffers.Dumps(options)[:-1], b"\1"):
        with pytest.raises(ModelError, match="not a FlexBuffer map"):
            decoded(contents)


def test_damaged_label_files():
    contents = model_files()[-1]
    with pytest.warns(jaxrt.JaxrtWarning, match="label files"):
        assert not parse_graph(contents.replace(b"PK\1\2", b"PK\0\0")).trailer
    graph = parse_graph(overwritten(contents, contents.index(b"PK\1\2") + 16, "<I", 0))
    with pytest.raises(ModelError, match=r"label files .* 'labels\.txt' .*CRC"):
        serialize_graph(graph)
    graph = parse_graph(zipped({"labels.txt": bytes(5000)}, after=NETWORK))
    with limits.overridden({"archive_bytes": 4999}), pytest.raises(UnsupportedError, match="archive_bytes"):
        serialize_graph(graph)


def test_a_type_in_options_that_tflite_lacks_is_refused():
    b = Builder()
    graph = b.graph(b.op("CAST", [b.input((1,))], "CastOptions", out_data_type=TensorType.MXFP4))
    with pytest.raises(UnsupportedError, match="cannot hold type mxfp4"):
        serialize_graph(graph, tflite=True)
