import numpy as np
import pytest
from ops.layers import ACTIVATIONS, Layers, random_layers

import jaxrt
from jaxrt.graph import Quantization


@random_layers
def test_fully_connected(net):
    for keep_num_dims in (False, True, False, True):
        leading, (depth, count) = net.sizes(net.size(1, 3)), net.sizes(2, 1, 6)
        # Unless the dimensions are kept, a row of the product may span several rows of the input.
        span = 1 if keep_num_dims else net.pick(1, leading[-1])
        inputs = [
            net.input(*leading, depth),
            net.normal(count, depth * span),
            net.pick(None, net.normal(count)),
        ]
        options = {"keep_num_dims": keep_num_dims, "fused_activation_function": net.pick(*ACTIVATIONS)}
        net.add("FULLY_CONNECTED", inputs, "FullyConnectedOptions", **options)
    net.check()


def test_shuffled_weights():
    net = Layers()
    x, weights = net.normal(2, 3), net.normal(32, 3)
    stored = [weights[block + row, column] for block in (0, 16) for column in range(3) for row in range(16)]
    inputs = [net.feed(x), np.reshape(stored, (32, 3))]
    net.add("FULLY_CONNECTED", inputs, "FullyConnectedOptions", weights_format="SHUFFLED16x1FLOAT32")
    net.check([x @ weights.T])


def test_shuffled_bytes():
    net = Layers()
    build, rng = net.builder, net.rng

    def table(scale, zero_point):
        return {"quantization": Quantization((scale,), (zero_point,))}

    net.values.append(rng.integers(0, 256, (4, 32), np.uint8))
    inputs = [
        build.input((4, 32), np.uint8, **table(1 / 128, 128)),
        build.constant(rng.permutation(256).astype(np.uint8).reshape(8, 32), **table(1 / 256, 128)),
        build.constant(rng.integers(-9999, 9999, 8, np.int32), **table(1 / 32768, 0)),
    ]
    outputs = [
        build.tensor((4, 8), np.int16, **table(1 / 4096, 0)),
        build.tensor((4, 32), np.uint8, **table(1 / 128, 128)),
    ]
    build.op(
        "FULLY_CONNECTED",
        inputs,
        "FullyConnectedOptions",
        out=outputs,
        weights_format="SHUFFLED4x16INT8",
        version=2,
    )
    net.outputs = outputs[:1]
    np.testing.assert_allclose(net.run()[0].astype(np.int32), net.litert()[0], atol=1)


@pytest.mark.parametrize(
    ("weights_format", "message"),
    [("SHUFFLED16x1FLOAT32", "4 rows, expected a multiple of 16"), ("SHUFFLED4x16INT8", "expected uint8")],
)
def test_float_weights_that_cannot_be_in_their_format(weights_format, message):
    net = Layers()
    inputs = [net.input(1, 16), net.normal(4, 16)]
    net.add("FULLY_CONNECTED", inputs, "FullyConnectedOptions", weights_format=weights_format)
    with pytest.raises(jaxrt.ModelError, match=message):
        net.run()


@random_layers
def test_batch_matmul(net):
    for adjoint_lhs, adjoint_rhs in ((False, False), (False, True), (True, False), (True, True)):
        batch, (rows, depth, columns) = net.sizes(3, 2, 3), net.sizes(3, 1, 5)
        left, right = ([net.pick(1, size) for size in batch[net.size(0, 3) :]] for _ in range(2))
        a = net.input(*left, *((depth, rows) if adjoint_lhs else (rows, depth)))
        b = net.input(*right, *((columns, depth) if adjoint_rhs else (depth, columns)))
        net.add(
            "BATCH_MATMUL", [a, b], "BatchMatMulOptions", adjoint_lhs=adjoint_lhs, adjoint_rhs=adjoint_rhs
        )
    net.check()


def test_batch_matmul_sums_int8_in_32_bits():
    net = Layers()
    a, b = np.full((2, 300), 127, np.int8), np.full((300, 2), -128, np.int8)
    net.add("BATCH_MATMUL", [net.feed(a), net.feed(b)], "BatchMatMulOptions", types=(np.int32,))
    np.testing.assert_array_equal(net.run()[0], np.full((2, 2), 127 * -128 * 300))


def test_tensorflows_products():
    net = Layers()
    a, b, c, d = net.normal(2, 3, 4), net.normal(1, 3, 5), net.normal(3, 4), net.normal(5, 4)
    net.add("CUSTOM:BatchMatMulV2", [net.feed(a), b], adj_x=True, adj_y=False)
    net.add("CUSTOM:BatchMatMulV2", [net.feed(a), d], adj_y=True)
    net.add("CUSTOM:MatMul", [net.feed(c), d], transpose_b=True)
    net.add("CUSTOM:MatMul", [net.feed(c), b[0]], transpose_a=True)
    net.add("CUSTOM:Einsum", [net.feed(a), d], equation="...ij,kj->k...i", N=2)
    net.check([a.mT @ b, a @ d.T, c @ d.T, c.T @ b[0], (a @ d.T).transpose(2, 0, 1)])
