from pathlib import Path

import h5py
import numpy as np
import pytest
from builder import litert
from jaxrt.converters import convert, read_tza, write_tza
from numpy.lib.stride_tricks import sliding_window_view

import jaxrt
from jaxrt import DataError
from jaxrt.cli.main import main

OIDN = Path(__file__).parents[3] / "shared/data/zoo/oidn"


def decoder(*levels):
    return " ".join(f"up dec_conv{level}a dec_conv{level}b" for level in levels)


ENCODER = "enc_conv0 enc_conv1 pool enc_conv2 pool enc_conv3 pool enc_conv4 pool"
NETWORKS = {
    "four": f"{ENCODER} enc_conv5a enc_conv5b {decoder(4, 3, 2, 1)} dec_conv0",
    "five": f"{ENCODER} enc_conv5 pool {decoder(5, 4, 3, 2, 1)} dec_conv0",
    "large": " pool ".join(f"enc_conv{i}a enc_conv{i}b" for i in range(1, 6))
    + f" {decoder(4, 3, 2, 1)} dec_conv1c",
    "early": "conv1 conv1b pool conv2 pool conv3 pool conv4 pool conv5 pool "
    + " ".join(f"up conv{i} conv{i}b" for i in range(6, 11))
    + " conv11",
}


def denoise(network, image):
    """Random weights, and what NumPy makes of an [H, W, C] image with them."""
    steps, random, weights = NETWORKS[network].split(), np.random.default_rng(0), {}
    height, width, _ = image.shape
    alignment = 2 ** steps.count("pool")
    x = np.pad(image, [(0, -height % alignment), (0, -width % alignment), (0, 0)])
    skips = [x]
    for step in steps:
        if step == "pool":
            x = x.reshape(len(x) // 2, 2, -1, 2, x.shape[2]).max(axis=(1, 3))
            skips += [x] * (len(skips) < steps.count("pool"))
        elif step == "up":
            x = np.concatenate([x.repeat(2, 0).repeat(2, 1), skips.pop()], axis=2)
        else:
            shape = (3 if step == steps[-1] else random.integers(4, 8), x.shape[2], 3, 3)
            filter = random.normal(0, (2 / 9 / shape[1]) ** 0.5, shape).astype(np.float16)
            bias = random.normal(0, 0.1, shape[0]).astype(np.float16)
            names = (f"{step}/W", f"{step}/b") if network == "early" else (f"{step}.weight", f"{step}.bias")
            weights.update(zip(names, (filter, bias), strict=True))
            windows = sliding_window_view(np.pad(x, [(1, 1), (1, 1), (0, 0)]), (3, 3), axis=(0, 1))
            x = np.einsum("yxihw,oihw->yxo", windows, filter.astype(float)) + bias
            x = np.maximum(x, 0)
    return weights, x[:height, :width]


def image_of(*shape):
    return np.random.default_rng(1).random(shape, np.float32)


@pytest.mark.parametrize(("network", "channels"), [("four", 3), ("five", 6), ("large", 9), ("early", 9)])
@pytest.mark.parametrize(("size", "is_fixed"), [((32, 64), False), ((37, 1), False), ((33, 47), True)])
def test_every_topology_at_any_size_in_litert(tmp_path, network, channels, size, is_fixed):
    image = image_of(*size, channels)
    weights, expected = denoise(network, image)
    write_tza(weights, tmp_path / "w.tza", version=1 if network == "early" else 2)
    convert(tmp_path / "w.tza", tmp_path / "m.circle", image_size=size if is_fixed else None)
    graph = jaxrt.load(tmp_path / "m.circle").graph
    assert any(op.kind == "SHAPE" for op in graph.operators) != is_fixed
    assert expected.std() > 0.01
    (found,) = litert(graph, image[None])
    np.testing.assert_allclose(found, expected[None].astype(np.float32), atol=1e-4, strict=True)


def test_an_odd_size_in_jaxrt_and_the_weights_back_out(tmp_path):
    image = image_of(19, 33, 3)
    weights, expected = denoise("four", image)
    write_tza(weights, tmp_path / "w.tza")
    convert(tmp_path / "w.tza", tmp_path / "m.circle")
    np.testing.assert_allclose(jaxrt.load(tmp_path / "m.circle")(image[None])[0][0], expected, atol=1e-4)
    convert(tmp_path / "m.circle", tmp_path / "out.tza")
    np.testing.assert_equal(read_tza(tmp_path / "out.tza"), weights)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dec_conv2a.bias": None}, "four-level network, but lack 'dec_conv2a.bias'"),
        ({"extra.weight": np.float32([1])}, "also have 'extra.weight'"),
        ({"enc_conv2.bias": np.float32([1])}, r"'enc_conv2.bias' is \[1\], expected"),
        ({"dec_conv0.weight": np.ones((3, 99, 3, 3), np.float32)}, "takes 99 channels, but gets"),
        ({"dec_conv0.weight": np.ones((3, 4, 1, 1), np.float32)}, r"expected \[out, in, 3, 3\]"),
    ],
)
def test_other_weights_are_refused(tmp_path, change, message):
    weights = denoise("four", image_of(1, 1, 3))[0] | change
    write_tza({name: values for name, values in weights.items() if values is not None}, tmp_path / "w.tza")
    with pytest.raises(DataError, match=message):
        convert(tmp_path / "w.tza", tmp_path / "m.circle")


@pytest.mark.skipif(not OIDN.exists(), reason="needs the shared zoo")
@pytest.mark.slow
def test_the_real_weights_give_the_real_librarys_images(tmp_path):
    assert main(["convert", str(OIDN / "rt_ldr.tza"), str(tmp_path / "m.circle")]) == 0
    model = jaxrt.load(tmp_path / "m.circle")
    with h5py.File(OIDN / "inputs.h5") as inputs, np.load(OIDN / "expected.npz") as expected:
        outputs = np.array([model(inputs[f"value/{r}/0"][()])[0] for r in range(2)])
        np.testing.assert_allclose(outputs.clip(max=1), [expected[f"r{r}_o0"] for r in range(2)], 0, 1e-4)
    _, maxima = jaxrt.calibrate(model, OIDN / "inputs.h5").series("output")
    np.testing.assert_allclose(maxima[:2], outputs.max(axis=(1, 2, 3, 4)), atol=1e-5)
