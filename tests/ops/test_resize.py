import numpy as np
import pytest
from ops.layers import Layers, random_layers

import jaxrt

TABLES = {
    "RESIZE_BILINEAR": "ResizeBilinearOptions",
    "RESIZE_NEAREST_NEIGHBOR": "ResizeNearestNeighborOptions",
}
MODES = ({}, {"align_corners": True}, {"half_pixel_centers": True})


@random_layers
def test_resizes(net):
    for kind, table in TABLES.items():
        for mode in MODES:
            x = net.input(net.size(1, 2), *net.sizes(2, 1, 9), net.size(1, 3))
            net.add(kind, [x, np.int32(net.sizes(2, 1, 14))], table, **mode)
    net.check()


def test_nearest_cells_follow_float32_rounding():
    """At these sizes, float32 puts some coordinate on the wrong side of a whole number."""
    net = Layers()
    kind = "RESIZE_NEAREST_NEIGHBOR"
    for sizes, new_sizes in (((2, 14), (82, 46)), ((26, 2), (22, 41)), ((14, 8), (23, 47))):
        x = net.input(1, *sizes, 1)
        for mode in (*MODES, MODES[1] | MODES[2]):
            net.add(kind, [x, np.int32(new_sizes)], TABLES[kind], **mode)
    for found, expected in zip(net.run(), net.litert(), strict=True):
        np.testing.assert_array_equal(found, expected)


def test_a_size_of_zero_is_refused():
    net = Layers()
    net.add("RESIZE_BILINEAR", [net.input(1, 2, 2, 1), np.int32([0, 3])], "ResizeBilinearOptions")
    with pytest.raises(jaxrt.ModelError, match=r"new size is \[0, 3\]"):
        net.run()
