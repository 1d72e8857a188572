"""Orientation and depth of image files."""

from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from PIL import Image

import jaxrt
from jaxrt import DataError
from jaxrt.pipelines.records import open_records

pytestmark = pytest.mark.filterwarnings("error::jaxrt.JaxrtWarning")
DEEP = np.random.default_rng(0).integers(1, 65536, (6, 8, 4), np.uint16)
# From stored rows to the upright picture, by the TIFF specification's Orientation.
UPRIGHT = {
    1: lambda x: x,
    2: lambda x: x[:, ::-1],
    3: lambda x: x[::-1, ::-1],
    4: lambda x: x[::-1],
    5: lambda x: x.swapaxes(0, 1),
    6: lambda x: np.rot90(x, -1),
    7: lambda x: x[::-1, ::-1].swapaxes(0, 1),
    8: lambda x: np.rot90(x),
}


@pytest.fixture
def pixels(model_of, read):
    def of(path, channels, size=(-1, -1), dtype=np.float32, **options):
        model = model_of(([1, *size, channels], dtype))
        return np.array(read(path, model, **{"scale": 1, "layout": "nhwc"} | options)[0][0][0])

    return of


def tiff(samples, **tags):
    """Uncompressed and 16-bit, with further tags as t274=6. Pillow writes no such colours."""
    height, width, count = samples.shape
    is_planar = tags.get("t284") == 2
    body = (np.moveaxis(samples, -1, 0) if is_planar else samples).astype("<u2").tobytes()
    strips = count if is_planar else 1
    fields = {256: [width], 257: [height], 258: [16] * count, 262: [1 if count < 3 else 2], 277: [count]}
    fields |= {273: [8 + n * len(body) // strips for n in range(strips)], 279: [len(body) // strips] * strips}
    fields |= {int(tag[1:]): [value] for tag, value in tags.items()}
    entries = b""
    for tag, values in sorted(fields.items()):
        packed = np.array(values, "<u2").tobytes()
        if len(packed) > 4:
            packed, body = (8 + len(body)).to_bytes(4, "little"), body + packed
        entries += np.array([tag, 3, len(values), 0], "<u2").tobytes() + packed.ljust(4, b"\0")
    head = b"II*\0" + (8 + len(body)).to_bytes(4, "little")
    Path("x.tif").write_bytes(head + body + len(fields).to_bytes(2, "little") + entries + bytes(4))
    return "x.tif"


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw", "tiff_adobe_deflate", "packbits"])
@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16", "I;16B"])
def test_a_tiff_in_every_orientation(pixels, mode, compression):
    if mode.startswith("I"):
        image = Image.fromarray(DEEP[..., 0].astype(">u2" if mode == "I;16B" else "<u2"))
        stored = DEEP[..., :1].repeat(3, -1) / 257
    else:
        image = Image.fromarray(DEEP.astype(np.uint8)).convert("RGB").convert(mode)
        stored = np.asarray(image.convert("RGB"))
    for orientation, upright in UPRIGHT.items():
        image.save("x.tif", compression=compression, tiffinfo={274: orientation})
        np.testing.assert_allclose(pixels("x.tif", 3), upright(stored), rtol=1e-6)


@pytest.mark.parametrize("planar", [1, 2])
def test_a_deep_colour_tiff_in_every_orientation(pixels, planar):
    for orientation, upright in UPRIGHT.items():
        found = pixels(tiff(DEEP, t274=orientation, t284=planar, t338=2), 4, scale=257)
        np.testing.assert_allclose(found, upright(DEEP), rtol=1e-6)


@pytest.mark.parametrize(
    ("suffix", "count"), [*(("png", n) for n in (1, 2, 3, 4)), *(("tif", n) for n in (1, 3, 4)), ("ppm", 3)]
)
def test_16_bits_are_kept_and_white_is_1(pixels, suffix, count):
    samples = DEEP[..., :count].copy()
    samples[0, 0] = 65535
    content = {
        "png": lambda: imagecodecs.png_encode(samples),
        "tif": lambda: imagecodecs.tiff_encode(
            samples.squeeze(), compression="lzw", **{"extrasample": 2} if count == 4 else {}
        ),
        "ppm": lambda: b"P6 8 6 65535\n" + samples.astype(">u2").tobytes(),
    }[suffix]()
    Path(path := f"x.{suffix}").write_bytes(content)
    colours = samples[..., [0, 1, 2] if count > 2 else [0, 0, 0]] / 65535
    alpha = samples[..., -1] / 65535 if count in (2, 4) else np.ones((6, 8))
    np.testing.assert_allclose(pixels(path, 4, scale=1 / 255), np.dstack([colours, alpha]), rtol=3e-7)
    assert (pixels(path, 3, scale=1 / 255)[0, 0] == 1).all()
    np.testing.assert_allclose(
        pixels(path, 1, scale=1 / 255)[..., 0], colours @ [0.299, 0.587, 0.114], rtol=1e-6
    )


def test_a_deep_png_is_turned_upright(pixels):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(DEEP[..., 0]).save("x.png", exif=exif)
    np.testing.assert_allclose(pixels("x.png", 1, scale=257), UPRIGHT[6](DEEP[..., :1]), rtol=1e-6)


def test_other_meanings_of_a_tiffs_samples(pixels):
    np.testing.assert_allclose(
        pixels(tiff(DEEP[..., :1], t262=0), 1, scale=257), 65535 - DEEP[..., :1], rtol=1e-6
    )
    half = np.uint16([[[1000, 2000, 3000, 13107]]])  # multiplied by an alpha of a fifth
    np.testing.assert_allclose(pixels(tiff(half, t338=1), 3, scale=257), [[[5000, 10000, 15000]]], rtol=1e-6)


def test_deep_pixels_are_resized_and_fit_integer_inputs(pixels):
    path = tiff(np.uint16([[[0], [1000]]]))
    np.testing.assert_allclose(pixels(path, 1, (1, 4), scale=257).ravel(), [0, 250, 750, 1000], rtol=1e-6)
    assert pixels(path, 1, (1, 8), interpolation="bicubic").min() == 0
    for dtype, scale, expected in ((np.uint16, None, 1000), (np.int32, 257, 1000), (np.uint8, None, 4)):
        assert pixels(path, 1, dtype=dtype, scale=scale).ravel().tolist() == [0, expected]
    for dtype in (np.float32, np.int32):
        with pytest.raises(DataError, match="--scale"):
            pixels(path, 1, dtype=dtype, scale=None)
    hidden = tiff(np.uint16([[[9000, 9000, 9000, 0], [100, 200, 300, 65535]]]), t338=2)
    np.testing.assert_allclose(
        pixels(hidden, 4, (1, 1), scale=257).ravel(), [100, 200, 300, 32767.5], rtol=1e-5
    )


@pytest.mark.parametrize("path", ["x.tif", "x.gif"])
def test_several_frames_are_not_cut_to_one(pixels, path):
    Image.new("L", (2, 2), 1).save(path, save_all=True, append_images=[Image.new("L", (2, 2), 200)])
    with pytest.raises(DataError, match="several frames"):
        pixels(path, 1)


@pytest.mark.parametrize(
    ("shape", "options", "size", "corner"),
    [
        ([1, 3, 224, 224], {}, (341, 256), (58, 16)),
        ([1, -1, -1, 3], {}, (341, 256), (58, 16)),
        ([1, 112, 112, 3], {}, (170, 128), (29, 8)),
        ([1, 3, 224, 224], {"crop_pct": 0.95, "interpolation": "bicubic"}, (313, 235), (44, 6)),
    ],
)
def test_the_imagenet_preset_has_torchvisions_bits(model_of, shape, options, size, corner):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (75, 100, 3), np.uint8))
    exif = Image.Exif()
    exif[274] = 6  # on its side, which torchvision ignores
    image.save("x.png", exif=exif)
    side, (left, top) = 112 if 112 in shape else 224, corner
    resized = image.resize(size, Image.Resampling.BICUBIC if options else Image.Resampling.BILINEAR)
    pixels = np.float32(resized)[top : top + side, left : left + side] / np.float32(255)
    expected = (pixels - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225])
    ((found,),) = open_records("x.png", model_of(shape), jaxrt.DataOptions(preset="imagenet", **options))
    np.testing.assert_array_equal(found[0], expected if shape[-1] == 3 else expected.transpose(2, 0, 1))
