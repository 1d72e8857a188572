"""Float models whose need for int16 is known."""

from dataclasses import replace

import numpy as np
from builder import Builder
from quantization.nets import random

WIDTH = 8
RECORDS = random(24, WIDTH)


def dense(net, x, name, weights):
    out = net.tensor((1, len(weights)))
    net.tensors[out] = replace(net.tensors[out], name=name)  # it may be empty
    return net.op("FULLY_CONNECTED", [x, weights, None], "FullyConnectedOptions", out=out)


def chain(names="abcde", sensitive=2):
    """Dense layers. One has huge weights for a dead input, which leave its others no uint8 steps."""
    net = Builder()
    y = net.input((1, WIDTH), name="x")
    for position, name in enumerate(names):
        weights = np.linalg.qr(random(WIDTH, WIDTH, seed=position))[0].astype(np.float32)
        if position == sensitive - 1:
            weights[0] = 0
        if position == sensitive:
            weights[:, 0] = 150
        y = dense(net, y, name, weights)
    return net.model(y)


def promoted(config):
    assert all(layer["dtype"] == "int16" for layer in config["layers"])
    return [layer["name"] for layer in config["layers"]]
