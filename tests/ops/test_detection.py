import numpy as np
import pytest
from ops.layers import Layers, random_layers

import jaxrt

V4, V5 = (np.int32, np.int32), (np.int32, np.float32, np.int32)


def uniform(net, *shape, low=0.0, high=1.0):
    return np.asarray(net.rng.uniform(low, high, shape), np.float32)


@random_layers
def test_non_max_suppression(net):
    for sigma in (None, net.pick(0.05, 0.3, 2)):
        count = net.size(8, 30)
        inputs = [
            net.feed(uniform(net, count, 4)),
            net.feed(uniform(net, count, low=-1)),
            np.int32(net.size(3, 35)),
        ]
        inputs += [net.feed(uniform(net, low=0.1, high=0.7)), net.feed(uniform(net, low=-1, high=-0.4))]
        if sigma is None:
            net.add("NON_MAX_SUPPRESSION_V4", inputs, types=V4)
        else:
            net.add("NON_MAX_SUPPRESSION_V5", [*inputs, np.float32(sigma)], types=V5)
    net.check(loops=True)


def suppress(boxes, scores, limit=3, iou_threshold=0.5, sigma=0.0):
    net = Layers()
    settings = [np.int32(limit), *np.float32([iou_threshold, 0, sigma])]
    inputs = [np.float32(boxes).reshape(-1, 4), np.float32(scores), *settings]
    net.add("NON_MAX_SUPPRESSION_V5", list(map(net.feed, inputs)), types=V5)
    return [output.tolist() for output in net.run()]


def test_suppression_of_nothing_of_nan_and_of_boxes_without_area():
    assert suppress([], []) == [[0, 0, 0], [0, 0, 0], 0]
    assert suppress([0, 0, 1, 1], [1], limit=0) == [[], [], 0]
    assert suppress([[0, 0, 1, 1], [0, 0, 1, 1], [0, 0, 0, 0]], [np.nan, 1, 2]) == [[2, 1, 0], [2, 1, 0], 2]


@pytest.mark.parametrize(
    ("setting", "message"),
    [({"iou_threshold": 1.5}, "IoU threshold"), ({"sigma": -1}, "sigma"), ({"limit": -1}, "-1 boxes")],
)
def test_settings_out_of_range_are_refused(setting, message):
    with pytest.raises(jaxrt.JaxrtError, match=message):
        suppress([0, 0, 1, 1], [1], **setting)


@random_layers
def test_detection_postprocess(net):
    filled = []
    for regular, classes_each in ((True, net.size(1, 2)), (False, net.pick(1, 2, 4, 2))):
        anchors, classes, limit = net.size(10, 25), net.size(2, 3), net.size(3, 12)
        inputs = [
            net.input(1, anchors, net.pick(4, 6)),
            net.feed(uniform(net, 1, anchors, classes + net.flip())),
            uniform(net, anchors, 4, low=0.3, high=0.7),
        ]
        net.add(
            "CUSTOM:TFLite_Detection_PostProcess",
            inputs,
            types=(np.float32,) * 4,
            max_detections=limit,
            max_classes_per_detection=classes_each,
            detections_per_class=net.size(2, 5),
            use_regular_nms=regular,
            num_classes=classes,
            nms_score_threshold=net.pick(0.2, 0.7),
            nms_iou_threshold=net.pick(0.3, 0.5),
            **{"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0},
        )
        rows = np.arange(limit * classes_each)
        filled.append((rows, 1, 1) if regular else (rows, classes_each, classes))

    # LiteRT leaves the rows that it does not fill uninitialized.
    expected = net.litert()
    for layer, (rows, stride, classes) in enumerate(filled):
        *tables, count = expected[4 * layer : 4 * layer + 4]
        for table in tables:
            table[0, (rows >= count * stride) | (rows % stride >= classes)] = 0
    net.check(expected, loops=True)
