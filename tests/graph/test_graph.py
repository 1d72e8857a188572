from dataclasses import replace

import numpy as np
import pytest
from builder import Builder
from model_files import BLOCK_SPARSE, raw

import jaxrt
from jaxrt.graph import Tensor, TensorType, Usage, validate
from jaxrt.graph.fingerprint import fingerprint
from jaxrt.graph.names import unique_names


def test_a_tensor_knows_its_usage_and_its_operators():
    b = Builder()
    x, two, state = b.input((-1, 3)), b.constant(np.float32([2])), b.tensor((1, 3), is_variable=True)
    y = b.op("MUL", [x, two], out=b.tensor((1, 3)))
    z = b.op("ADD_N", [y, y, x, state], out=b.tensor((1, 3)))
    tensors = b.model(z).graph.tensors
    assert [(t.usage, t.defined_by, t.used_by) for t in tensors] == [
        (Usage.INPUT, None, (0, 1)),
        (Usage.CONSTANT, None, (0,)),
        (Usage.VARIABLE, None, (1,)),
        (Usage.OUTPUT, 0, (1,)),
        (Usage.OUTPUT, 1, ()),
    ]
    assert (tensors[x].shape, tensors[x].signature, tensors[x].byte_size) == ((1, 3), (-1, 3), 12)
    assert tensors[two].scalar == 2.0
    with pytest.raises(jaxrt.ModelError, match="no data"):
        _ = tensors[y].data


def test_validation():
    b = Builder()
    x = b.input((2,), name="x")
    y = b.op("ABS", [x], out=b.tensor(name="y"))
    graph = b.graph(b.op("NEG", [y]))
    first, second = graph.operators

    def refused(message, **changes):
        with pytest.raises(jaxrt.ModelError, match=message):
            validate(replace(graph, subgraphs=(replace(graph.subgraphs[0], **changes),)))

    refused(r"operator 0 \(NEG\) reads tensor 'y' before it is defined", operators=(second, first))
    refused("'y' is defined twice: by operator 0 .* and by operator 1", operators=(first, first))
    refused("'x' is defined twice: by input 0", operators=(replace(first, outputs=(x,)),))
    refused("refers to tensor 9", outputs=(9,))
    refused("calls itself", operators=(replace(first, options={"init_subgraph_index": 0}),))
    refused("holds 4 bytes, expected 8", tensors=(*graph.tensors, Tensor("c", (2,), raw=raw(np.float32(1)))))


def test_packed_types():
    nibbles = raw(np.uint8([0x8F, 0x07]))
    assert Tensor("", (3,), TensorType.INT4, nibbles).data.tolist() == [-1, -8, 7]
    assert Tensor("", (3,), TensorType.UINT4, nibbles).data.tolist() == [15, 8, 7]
    q4 = raw(np.float16(0.5), np.arange(16, dtype=np.uint8) | 0xA0)
    assert (
        Tensor("", (32,), TensorType.GGML_Q4_0, q4).data.tolist()
        == [(n - 8) / 2 for n in range(16)] + [1] * 16
    )
    q8 = raw(np.float16(2), np.arange(-16, 16, dtype=np.int8))
    assert Tensor("", (32,), TensorType.GGML_Q8_0, q8).data.tolist() == list(range(-32, 32, 2))
    strings = raw(np.int32([2, 16, 18, 21]), np.frombuffer(b"hiyou", np.uint8))
    assert Tensor("", (2,), TensorType.STRING, strings).data.tolist() == [b"hi", b"you"]


def test_block_sparse_data_is_made_dense():
    tensor = Tensor("", (2, 4), raw=raw(np.float32([1, 2, 3, 4])), sparsity=BLOCK_SPARSE)
    assert tensor.data.tolist() == [[0, 0, 1, 2], [3, 4, 0, 0]]


def test_repeated_names_get_their_index():
    b = Builder()
    for name in ("a", "a", "a#1", "b"):
        b.tensor(name=name)
    assert list(unique_names(b.graph()).values()) == ["a#0", "a#1#1", "a#1", "b"]


def test_the_fingerprint_follows_weights_and_options_but_not_names():
    def digest(name="x", weight=1, activation="NONE"):
        b = Builder()
        inputs = [b.input((2,), name=name), np.float32([weight, 2])]
        return fingerprint(b.graph(b.op("ADD", inputs, "AddOptions", fused_activation_function=activation)))

    assert digest() == digest(name="y")
    assert len({digest(), digest(weight=3), digest(activation="RELU")}) == 3
