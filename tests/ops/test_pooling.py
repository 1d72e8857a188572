import numpy as np
import pytest
from ops.layers import ACTIVATIONS, PADDINGS, Layers, random_layers

import jaxrt


def add_pool(net, kind, x, window, strides=(1, 1), **options):
    options |= dict(
        zip(("filter_height", "filter_width", "stride_h", "stride_w"), (*window, *strides), strict=True)
    )
    net.add(kind, [x], "Pool2DOptions", **options)


@random_layers
def test_pools(net):
    for kind in ("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D"):
        for padding in PADDINGS:
            window = net.sizes(2)
            sizes = [net.size(span if padding == "VALID" else 1, 8) for span in window]
            x, activation = net.input(net.size(1, 2), *sizes, net.size()), net.pick(*ACTIVATIONS)
            add_pool(
                net,
                kind,
                x,
                window,
                net.sizes(2, 1, 3),
                padding=padding,
                fused_activation_function=activation,
            )
    net.check()


def test_max_pool_passes_over_nan_in_small_and_large_windows():
    net = Layers()
    x = net.normal(3, 70, 70, 1)
    x[0, 0, 0] = x[1, 35, 35] = x[2, -1, -1] = np.nan
    add_pool(net, "MAX_POOL_2D", net.feed(x), (2, 2), (2, 2), padding="VALID")
    add_pool(net, "MAX_POOL_2D", net.feed(x), (70, 70), padding="VALID")
    small, whole = net.run()
    np.testing.assert_array_equal(small, np.nanmax(x.reshape(3, 35, 2, 35, 2, 1), (2, 4)))
    np.testing.assert_array_equal(whole, np.nanmax(x, (1, 2), keepdims=True))


def test_l2_pool_of_zeros_has_a_finite_gradient():
    net = Layers()
    add_pool(net, "L2_POOL_2D", net.feed(np.zeros((1, 2, 2, 1), np.float32)), (2, 2))
    net.check()


def pool_with_argmax(x, window, strides, padding, include_batch):
    sizes, before = [], []
    for size, span, step in zip(x.shape[1:3], window, strides, strict=True):
        sizes.append(-(-(size if padding == "SAME" else size - span + 1) // step))
        before.append(max((sizes[-1] - 1) * step + span - size, 0) // 2)
    positions = np.arange(x.size).reshape(x.shape)
    index = np.zeros((len(x), *sizes, x.shape[3]), np.int32)
    for b, i, j, c in np.ndindex(index.shape):
        top, left = i * strides[0] - before[0], j * strides[1] - before[1]
        cells = b, slice(max(top, 0), top + window[0]), slice(max(left, 0), left + window[1]), c
        index[b, i, j, c] = positions[cells].flat[x[cells].argmax()]
    return x.flat[index.ravel()].reshape(index.shape), index if include_batch else index % x[0].size


@random_layers
def test_max_pool_with_argmax(net):
    expected = []
    for padding, include_batch in zip(PADDINGS, net.pick((False, True), (True, False)), strict=True):
        x = net.normal(2, *net.sizes(2, 4, 7), 2).round()  # with ties
        window, strides = net.sizes(2, 2, 4), net.sizes(2, 1, 3)
        options = {
            "ksize": [1, *window, 1],
            "strides": [1, *strides, 1],
            "include_batch_in_index": include_batch,
        }
        net.add(
            "CUSTOM:MaxPoolWithArgmax",
            [net.feed(x)],
            types=(np.float32, np.int32),
            padding=padding,
            **options,
        )
        expected += pool_with_argmax(x, window, strides, padding, include_batch)
    net.check(expected)


def test_pooling_across_channels_is_refused():
    net = Layers()
    options = {"ksize": [1, 1, 1, 2], "strides": [1, 1, 1, 1], "padding": "VALID"}
    net.add("CUSTOM:MaxPoolWithArgmax", [net.input(1, 2, 2, 2)], types=(np.float32, np.int64), **options)
    with pytest.raises(jaxrt.UnsupportedError, match=r"expected \[1, height, width, 1\]"):
        net.run()
