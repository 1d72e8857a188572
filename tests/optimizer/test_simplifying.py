"""The rules for constants, needless operators, reshapes, broadcasts and arithmetic, each alone."""

from dataclasses import replace

import numpy as np
import pytest
from builder import litert
from optimized import NCHW, NHWC, Net, cases, check_case, finished, kinds, optimized

from jaxrt.graph import Quantization, TensorType
from jaxrt.graph.edit.draft import Draft
from jaxrt.graph.edit.driver import apply_rules, rule
from jaxrt.optimizer.passes import optimize_graph

X = (2, 4, 6)
BATCHED = (-1, 4, 6)
ANY = (-1, -1, 6)
case, CASES = cases()


def first_size(n, x, axis):
    shape = n.SHAPE(x, out=np.int32, out_type=TensorType.INT32)
    return n.STRIDED_SLICE(shape, (axis,), (axis + 1,), (1,), shrink_axis_mask=1, out=np.int32)


def flattened(n, x):
    return n.RESHAPE(x, n.PACK(first_size(n, x, 0), np.int32(24), values_count=2, out=np.int32))


def as_float(n, x):
    return n.CAST(x, in_data_type=TensorType.INT32)


def half(n, values):
    return n.DEQUANTIZE(values.astype(np.float16))


def mask(n, x):
    return n.GREATER(x, 0.0, out=np.bool_)


def guarded(n, x, size):
    index = n.CAST(mask(n, x), out=np.int32)
    wrapped = n.FLOOR_MOD(n.ADD(index, np.int32(size), out=np.int32), np.int32(size), out=np.int32)
    return n.GATHER(n.weights(5, 2), wrapped)


case("fold_constants", X, lambda n, x: n.ADD(x, n.TRANSPOSE(n.MUL(n.weights(6, 4), 2.0), (1, 0))), "ADD")
case("fold_constants", X, lambda n, x: n.ADD(x, n.GATHER(n.EXP(n.weights(3, 6)), (2, 0, 1, 1))), "ADD")
case("fold_constants", X, lambda n, x: n.ADD(x, n.SUB(n.weights(6), 0.5, act="RELU")), "ADD")
case("fold_constants", X, lambda n, x: n.ADD(x, n.RESHAPE(half(n, n.weights(24)), (4, 6))), "ADD")
case("fold_constants", X, lambda n, x: n.ADD(x, half(n, n.weights(6))), None)
case("fold_constants", X, lambda n, x: (n.RELU(x), n.NEG(n.weights(3))), None)
case("decode_weights", X, lambda n, x: n.ADD(x, half(n, n.weights(6))), "ADD")
case("fold_shape", X, lambda n, x: as_float(n, first_size(n, x, 0)), "STRIDED_SLICE CAST")
case("fold_shape", BATCHED, lambda n, x: as_float(n, first_size(n, x, 0)), None)
case("fold_known_sizes", BATCHED, lambda n, x: as_float(n, first_size(n, x, 1)), "CAST")
case("fold_known_sizes", BATCHED, lambda n, x: as_float(n, first_size(n, x, 0)), None)
case("fold_reshape_shape", BATCHED, flattened, "RESHAPE")
case(
    "fold_reshape_shape",
    ANY,
    lambda n, x: n.RESHAPE(x, n.SHAPE(x, out=np.int32, out_type=TensorType.INT32)),
    None,
)
case("narrow_index_constants", X, lambda n, x: n.PAD(x, np.ones((3, 2), np.int64)), "PAD")

case("merge_duplicates", X, lambda n, x: n.SUB(n.ADD(x, 2.0), n.ADD(2.0, x)), "ADD SUB")
case("merge_duplicates", X, lambda n, x: n.ADD(n.mean(x, -1), n.mean(x, 2)), "MEAN ADD")
case("merge_duplicates", X, lambda n, x: (n.NEG(n.TANH(x)), n.TANH(x)), "TANH NEG")
case("merge_duplicates", X, lambda n, x: (n.TANH(x), n.TANH(x)), None)
case("merge_duplicates", X, lambda n, x: n.ADD(n.SUB(x, 2.0), n.SUB(2.0, x)), None)
case("merge_duplicates", X, lambda n, x: n.SUB(n.ADD(x, 2.0), n.ADD(x, 2.0, act="RELU")), None)
case("merge_duplicates", X, lambda n, x: n.SUB(n.dense(x, 6), n.dense(x, 6)), None)
case("remove_neutral_arithmetic", X, lambda n, x: n.ADD(n.TANH(n.MUL(1.0, x)), np.zeros(6, "f4")), "TANH")
case("remove_neutral_arithmetic", X, lambda n, x: n.TANH(n.SUB(0.0, x)), None)
case("remove_neutral_arithmetic", X, lambda n, x: n.TANH(n.ADD(x, 0.0, act="RELU")), None)
case("remove_neutral_arithmetic", (-1, 6), lambda n, x: n.TANH(n.ADD(x, np.zeros((3, 6), "f4"))), None)
case("remove_neutral_arithmetic", X, lambda n, x: n.ADD(x, 0.0), None)
case("remove_idle_reshape", BATCHED, lambda n, x: n.TANH(n.RESHAPE(x, BATCHED)), "TANH")
case("remove_idle_transpose", X, lambda n, x: n.TANH(n.TRANSPOSE(x, (0, 1, 2))), "TANH")
case("remove_idle_transpose", (2, 2), lambda n, x: n.TANH(n.TRANSPOSE(x, (1, 0))), None)
case("remove_idle_copy", X, lambda n, x: n.TANH(n.TILE(n.SLICE(x, (0, 0, 0), X), (1, 1, 1))), "TANH")
case("remove_idle_copy", BATCHED, lambda n, x: n.TANH(n.PAD(x, np.zeros((3, 2), "i4"))), "TANH")
case("remove_idle_copy", BATCHED, lambda n, x: n.TANH(n.TILE(x, (2, 1, 1))), None)
case("remove_idle_copy", (6,), lambda n, x: n.TANH(n.STRIDED_SLICE(x, (5,), (0,), (-1,), end_mask=1)), None)
case(
    "remove_single_part",
    X,
    lambda n, x: n.TANH(*n.SPLIT(np.int32(1), n.CONCATENATION(x, axis=1), out=1, num_splits=1)),
    "TANH",
)
case("remove_idle_cast", X, lambda n, x: n.TANH(n.CAST(x)), "TANH")
case("remove_idle_cast", X, lambda n, x: n.CAST(n.CAST(x, out=np.int32)), None)
case("remove_constant_select", X, lambda n, x: n.TANH(n.SELECT_V2(np.zeros(6, bool), -1e9, x)), "TANH")
case("remove_constant_select", X, lambda n, x: n.TANH(n.SELECT_V2(np.arange(6) < 3, -1e9, x)), None)
case("remove_constant_select", X, lambda n, x: n.TANH(n.SELECT_V2(np.ones(6, bool), 2.0, x)), None)
case("remove_gather_guard", X, lambda n, x: guarded(n, x, 5), "GREATER CAST GATHER")
case("remove_gather_guard", X, lambda n, x: guarded(n, x, 1), None)

case("merge_reshapes", BATCHED, lambda n, x: n.RESHAPE(n.RESHAPE(x, (-1, 6)), (-1, 24)), "RESHAPE")
case("merge_reshapes", ANY, lambda n, x: n.EXPAND_DIMS(n.EXPAND_DIMS(x, (0,)), (0,)), None)
case("squeeze_to_reshape", (-1, 1, 6), lambda n, x: n.SQUEEZE(x, squeeze_dims=(1,)), "RESHAPE")
case("squeeze_to_reshape", ANY, lambda n, x: n.EXPAND_DIMS(x, (0,)), None)
case("pack_to_reshape", X, lambda n, x: n.PACK(x, values_count=1, axis=1), "RESHAPE")
case("pack_to_reshape", X, lambda n, x: n.PACK(x, x, values_count=2, axis=1), None)
case(
    "whole_copy_to_reshape",
    (1, 6),
    lambda n, x: n.STRIDED_SLICE(x, (0, 0), (1, 6), (1, 1), shrink_axis_mask=1),
    "RESHAPE",
)
case(
    "whole_copy_to_reshape",
    (2, 6),
    lambda n, x: n.STRIDED_SLICE(x, (0, 0), (1, 6), (1, 1), shrink_axis_mask=1),
    None,
)
case("whole_gather_to_reshape", (1, 3), lambda n, x: n.GATHER_ND(x, (((0, 0), (0, 1), (0, 2)),)), "RESHAPE")
case("whole_gather_to_reshape", (1, 3), lambda n, x: n.GATHER_ND(x, ((0, 0), (0, 2), (0, 1))), None)
case("whole_gather_to_reshape", X, lambda n, x: n.GATHER(x, ((0, 1), (2, 3)), axis=1), "RESHAPE")
case("transpose_to_reshape", (-1, 6, 1, 1), lambda n, x: n.TRANSPOSE(x, NHWC), "RESHAPE")
case("transpose_to_reshape", (-1, 6), lambda n, x: n.TRANSPOSE(x, (1, 0)), None)
case("fold_reshape_into_reduction", BATCHED, lambda n, x: n.RESHAPE(n.mean(x, 1), (-1, 6)), "MEAN")
case(
    "fold_reshape_into_reduction", X, lambda n, x: n.EXPAND_DIMS(n.SUM(x, (1,), keep_dims=False), (1,)), "SUM"
)
case("fold_reshape_into_reduction", X, lambda n, x: n.RESHAPE(n.mean(x, 1), (6, 2)), None)
case(
    "move_reshape_past_elementwise",
    (-1, 24),
    lambda n, x: n.ADD(n.RESHAPE(x, BATCHED), n.weights(4, 6)),
    "ADD RESHAPE",
)
case("move_reshape_past_elementwise", (-1, 24), lambda n, x: n.ADD(n.RESHAPE(x, BATCHED), n.weights(6)), None)
case("move_reshape_past_elementwise", X, lambda n, x: (y := n.RESHAPE(x, (8, 6)), n.TANH(y)), None)
case(
    "fold_reshapes_into_batch_matmul merge_reshapes remove_idle_reshape",
    (2, 3, 4, 4),
    lambda n, x: n.RESHAPE(n.BATCH_MATMUL(y := n.RESHAPE(x, (6, 4, 4)), y, adjoint_rhs=True), (2, 3, 4, 4)),
    "BATCH_MATMUL",
)

case("merge_transposes", X, lambda n, x: n.TRANSPOSE(n.TRANSPOSE(x, (1, 0, 2)), (0, 2, 1)), "TRANSPOSE")
case(
    "merge_transposes_across_reshape remove_idle_transpose",
    (-1, 2, 3, 4),
    lambda n, x: n.TRANSPOSE(n.RESHAPE(n.TRANSPOSE(x, NCHW), (-1, 4, 6)), (0, 2, 1)),
    "RESHAPE",
)
case(
    "merge_transposes_across_reshape",
    (1, 2, 3, 4),
    lambda n, x: n.TRANSPOSE(n.RESHAPE(n.TRANSPOSE(x, NCHW), (1, 8, 3)), (0, 2, 1)),
    None,
)
case(
    "merge_reshapes_across_transpose merge_reshapes",
    (5, 6),
    lambda n, x: n.RESHAPE(n.TRANSPOSE(n.RESHAPE(x, (1, 5, 2, 3)), NHWC), (2, 3, 5)),
    "RESHAPE TRANSPOSE",
)

case(
    "neutral_mask_to_broadcast move_broadcast_past_elementwise remove_broadcast",
    X,
    lambda n, x: n.ADD(
        x, n.SELECT_V2(n.LOGICAL_AND(np.ones((4, 1), bool), mask(n, n.mean(x, 1)), out=np.bool_), 0.0, -9.0)
    ),
    "MEAN GREATER SELECT_V2 ADD",
)
case(
    "neutral_mask_to_broadcast",
    X,
    lambda n, x: n.LOGICAL_OR(np.ones(6, bool), mask(n, x), out=np.bool_),
    None,
)
case("remove_broadcast", (1, 6), lambda n, x: n.ADD(n.BROADCAST_TO(x, (4, 6), version=2), x), None)

case("div_to_mul", X, lambda n, x: n.DIV(x, n.weights(6), act="RELU"), "MUL+RELU")
case("div_to_mul", X, lambda n, x: n.FLOOR(n.ADD(n.DIV(x, 3.0), 0.5)), None)
case("div_to_mul", X, lambda n, x: n.DIV(x, 3e38), None)
case("div_to_mul", X, lambda n, x: n.DIV(3.0, x), None)
case("sub_to_add", X, lambda n, x: n.SUB(x, n.weights(6), act="RELU6"), "ADD+RELU6")
case("sub_to_add", X, lambda n, x: n.SUB(n.weights(6), x), None)
case("pow_to_mul", X, lambda n, x: n.POW(x, 2.0), "MUL")
case("pow_to_mul", X, lambda n, x: n.POW(x, 3.0), None)
case("merge_constant_arithmetic", X, lambda n, x: n.MUL(n.MUL(x, n.weights(6)), 3.0, act="RELU"), "MUL+RELU")
case("merge_constant_arithmetic", X, lambda n, x: n.ADD(n.ADD(x, 1.0, act="RELU"), 3.0), None)
case("merge_constant_arithmetic", X, lambda n, x: n.ADD(n.ADD(x, n.weights(6)), n.weights(4, 1)), None)
case("merge_constant_arithmetic", X, lambda n, x: n.ADD(n.ADD(x, 12582912.0), -12582912.0), None)  # it rounds
case("sum_to_mean", BATCHED, lambda n, x: n.MUL(n.SUM(x, (1,), keep_dims=True), 0.25), "MEAN")
case("sum_to_mean", BATCHED, lambda n, x: n.MUL(n.SUM(x, (0, 1), keep_dims=True), 0.25), None)
case("merge_means", X, lambda n, x: n.MEAN(n.MEAN(x, (0,), keep_dims=False), (1,), keep_dims=False), "MEAN")
case("merge_means", X, lambda n, x: n.MEAN(n.mean(x, 0), (1,), keep_dims=False), None)
case("sqrt_div_to_rsqrt_mul", X, lambda n, x: n.DIV(x, n.SQRT(n.EXP(x))), "EXP RSQRT MUL")


@pytest.mark.parametrize("each", CASES)
def test_rule(each):
    check_case(*each)


def test_dead_operators_go():
    net = Net()
    x = net.input(X)
    net.EXP(x)
    result, fired = optimized(finished(net, net.TANH(x)))
    assert kinds(result) == "TANH" and fired == {"remove_dead_code": 1}


def test_a_fold_does_not_blow_the_file_up():
    net = Net()
    wide = net.op("BROADCAST_TO", [np.float32(2), np.int32([4096, 4096])], out=net.tensor((4096, 4096)))
    graph = net.graph(net.op("MUL", [net.input((4096,)), wide], out=net.tensor((4096, 4096))))
    assert optimize_graph(graph, only=["constants"])[0] is graph


def test_a_constant_that_cannot_be_computed_stays_to_fail_by_name():
    net = Net()
    graph = net.graph(net.ADD(net.input((2,)), net.GATHER(net.weights(3), (0, 7))))
    assert optimize_graph(graph)[0] is graph


def test_random_quantized_and_custom_operators_are_left_alone():
    net = Net()
    grid = {"quantization": Quantization((0.5,), (0,))}
    x, q = net.input((2,)), net.input((2,), np.int8, **grid)
    twice = [
        net.op(kind, inputs, out=net.tensor((2,), dtype, **fields))
        for kind, inputs, dtype, fields in [
            ("RANDOM_UNIFORM", [np.int32([2])], np.float32, {}),
            ("CUSTOM:Erf", [x], np.float32, {}),
            ("RESHAPE", [q, np.int32([2])], np.int8, grid),
        ]
        for _ in range(2)
    ]
    graph = net.graph(
        net.CONCATENATION(*twice[:4], axis=0), net.CONCATENATION(*twice[4:], axis=0, out=np.int8)
    )
    assert optimize_graph(graph)[0] is graph


@pytest.mark.parametrize("declared", [{"shape": (1, 6)}, {"shape": ()}, {"shape": (), "has_shape": False}])
def test_a_shape_that_the_file_does_not_vouch_for_is_not_trusted(declared):
    net = Net()
    hidden = net.TANH(net.input((-1, 6)))
    net.tensors[hidden] = replace(net.tensors[hidden], **declared)
    row = net.op("SLICE", [hidden, np.int32([0, 0]), np.int32([1, 6])], out=net.tensor((1, 6)))
    sizes = net.CAST(net.SHAPE(hidden, out=np.int32, out_type=TensorType.INT32))
    graph, x = net.graph(net.NEG(net.ADD(row, 0.0)), sizes), net.weights(3, 6)
    result, _ = optimize_graph(graph)
    assert kinds(result) == "TANH SLICE SHAPE CAST NEG"
    assert result.tensors[1].signature == declared["shape"]
    first, shape = litert(result, x)
    np.testing.assert_allclose(first, -np.tanh(x[:1]), atol=1e-6)
    assert shape.tolist() == [3, 6]


def test_a_squeeze_of_whatever_is_one_keeps_its_meaning():
    net = Net()
    squeezed = net.op("SQUEEZE", [net.input((-1, 1, 6))], "SqueezeOptions", out=net.tensor((6,)))
    result, _ = optimize_graph(net.graph(squeezed))
    assert litert(result, net.weights(3, 1, 6))[0].shape == (3, 6)


def test_broadcast_gets_a_version_that_litert_has():
    net = Net()
    graph = net.graph(net.op("BROADCAST_TO", [net.input((2,)), np.int32([2, 2])], out=net.tensor((2, 2))))
    assert optimize_graph(graph)[0] is graph
    result, _ = optimize_graph(graph, target="tflite")
    assert litert(result, np.float32([1, 2]))[0].tolist() == [[1, 2], [1, 2]]


def test_rules_that_undo_each_other_are_stopped():
    @rule("ADD")
    def swap_operands(op, draft):
        op.inputs = op.sources[::-1]
        return True

    net = Net()
    draft = Draft(net.subgraph(net.ADD(net.input(X), 1.0)))
    assert apply_rules(draft, [swap_operands]) == {"swap_operands": 50}
