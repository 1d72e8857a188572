"""Folders of raw files, NumPy files and images."""

import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jaxrt
from jaxrt import DataError

pytestmark = pytest.mark.filterwarnings("error::jaxrt.JaxrtWarning")
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


def test_raw_files_come_in_natural_order_with_links_and_without_litter(model_of, read):
    Path("d").mkdir()
    for value, name in enumerate(["d/a2", "d/A10", "elsewhere", "d/b1"]):
        np.float32([value]).tofile(name)
    Path("d/a11").symlink_to("../elsewhere")
    for name in (".DS_Store", "._a2", "Thumbs.db"):
        Path("d", name).write_bytes(b"junk")
    assert read("d", model_of([1])) == [[[n]] for n in range(4)]
    Path("d/labels.txt").write_text("cat")
    Path("d/inner").mkdir()
    with pytest.warns(jaxrt.JaxrtWarning, match="left out 2 name"):
        assert len(read("d", model_of([1]))) == 4
    Path("elsewhere").unlink()
    with pytest.raises(DataError, match="'d/a11' is a link to nothing"):
        read("d", model_of([1]))


def test_a_raw_file_of_another_type(model_of, read):
    np.zeros(3).tofile("x.bin")
    with pytest.raises(DataError, match=r"x.bin': input 'a'.* got 24 bytes, expected 12.*float64"):
        read(".", model_of([1, 3]))
    np.uint8([0, 128, 255]).tofile("x.bin")
    assert read(".", model_of(([1, 3], np.int8, 1.0, -128)), scale=1) == [[[[-128, 0, 127]]]]
    with pytest.raises(DataError, match="255, outside its range"):
        read(".", model_of(([1, 3], np.bool_)))


@pytest.mark.parametrize(
    ("spec", "dtype", "message"),
    [
        ([-1, 64], np.float64, "got 512 bytes, expected 256.*float64"),
        ([1, -1], np.float64, "seem to be of another type"),
        (([-1, 16], np.int8, 1.0, 0), np.int8, "seem to be of another type"),
    ],
)
def test_raw_bytes_of_another_type_do_not_pass_for_another_shape(model_of, read, spec, dtype, message):
    np.random.default_rng(0).uniform(-100, 100, 64).astype(dtype).tofile("x.bin")
    with pytest.raises(DataError, match=message):
        read("x.bin", model_of(spec))


def test_text_tensors_beside_notes(model_of, read):
    for name, text in {"1.txt": "1 2", "2.txt": "3 4", "README.md": "# Set", "labels.txt": "7\n8"}.items():
        Path(name).write_text(text)
    with pytest.warns(jaxrt.JaxrtWarning, match="left out 2 name"):
        assert read(".", model_of([2])) == [[[1, 2]], [[3, 4]]]


def test_a_scale_that_no_input_gets_is_refused(model_of, read):
    pixels = np.full((1, 2), 255, np.float32)
    with pytest.warns(jaxrt.JaxrtWarning), pytest.raises(DataError, match="no input gets any"):
        read((pixels, pixels), model_of([1, 2], [1, 2]), scale=1 / 255)


def test_numpy_files_hold_one_record_or_several(model_of, read):
    np.save("1.npy", np.float32([[0, 1]]))
    np.save("2.npy", np.asfortranarray([[2.0, 3], [4, 5], [6, 7]]))
    np.save("10.npy", np.array([8, 9], ">f4"))
    assert read(".", model_of([1, 2])) == [[[[n, n + 1]]] for n in range(0, 10, 2)]
    Path("3.bin").write_bytes(bytes(8))
    with pytest.raises(DataError, match=r"mixes kinds.*--data-format numpy or directory"):
        read(".", model_of([1, 2]))


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_bad_numpy_files(model_of, read):
    np.save("pickled.npy", np.array([Trap()]))
    np.savez("pickled.npz", np.array([Trap()]))
    np.save("good.npy", np.ones((3000, 2), "f"))
    np.savez("good.npz", np.ones((3000, 2), "f"))
    plain, archive = Path("good.npy").read_bytes(), Path("good.npz").read_bytes()
    Path("short.npy").write_bytes(plain[:-4])
    Path("twice.npy").write_bytes(plain * 2)
    Path("header.npy").write_bytes(plain.replace(b"(3000", b"((300"))
    Path("short.npz").write_bytes(archive[:-40])
    Path("flipped.npz").write_bytes(archive[:9000] + b"\7" + archive[9001:])
    for name, message in {
        "pickled.npy": "never loaded",
        "pickled.npz": "never loaded",
        "short.npy": "cut short",
        "twice.npy": "one array a file",
        "header.npy": "cannot be read",
        "short.npz": "cannot be read",
        "flipped.npz": "CRC",
    }.items():
        with pytest.raises(DataError, match=f"'{name}'.*{message}"):
            read(name, model_of([1, 2]))
    assert not Path("sprung").exists()
    with pytest.raises(DataError, match=r"Use .npz"):
        read("good.npy", model_of([1, 2], [1, 2]))


@pytest.fixture
def pixels_for(model_of, read):
    def one(spec, image=PIXELS, save=(), **options):
        (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save("x.png", **dict(save))
        return np.array(read("x.png", model_of(spec), **{"scale": 1} | options)[0][0])

    return one


def test_layout_and_normalization_follow_the_model(pixels_for):
    mean, std = [0.1, 0.2, 0.3], [0.5, 0.25, 2]
    expected = np.float32((PIXELS[None, ..., ::-1] / 255 - mean) / std)
    options = {"scale": 1 / 255, "mean": mean, "std": std, "bgr": True}
    np.testing.assert_allclose(pixels_for([1, 6, 8, 3], **options), expected, atol=1e-7)
    np.testing.assert_allclose(
        pixels_for([-1, 3, -1, -1], **options), expected.transpose(0, 3, 1, 2), atol=1e-7
    )
    assert (pixels_for(([6, 8, 3], np.uint8, 0.1, 5), scale=None) == PIXELS).all()
    assert (pixels_for(([6, 8, 3], np.int8, 1 / 255, -128), scale=1 / 255) + 128 == PIXELS).all()
    assert (pixels_for([1, 3, 6, 4], layout="nchw", crop=True)[0] == np.moveaxis(PIXELS[:, 2:6], 2, 0)).all()


def test_resize_and_crop(pixels_for):
    doubled = PIXELS.repeat(2, 0).repeat(2, 1)
    nearest = {"interpolation": "nearest"}
    assert (pixels_for([12, 8, 3], **nearest) == PIXELS.repeat(2, 0)).all()
    assert (pixels_for([12, 12, 3], crop=True, **nearest) == doubled[:, 2:14]).all()
    assert (pixels_for([8, 8, 3], resize=12, **nearest) == doubled[2:10, 4:12]).all()
    assert (pixels_for([1, -1, -1, 3], resize=(12, 16), **nearest) == doubled).all()
    assert (pixels_for([1, 12, -1, 3], **nearest) == doubled).all()
    ramp = np.uint8([[0, 200]] * 2)
    assert pixels_for([2, 4], ramp).tolist() == [[0, 50, 150, 200]] * 2


def test_grey_alpha_depth_and_rotation(pixels_for):
    grey, with_alpha = PIXELS[..., 0], np.dstack([PIXELS, PIXELS[..., 0]])
    assert (pixels_for([6, 8, 3], grey) == grey[..., None]).all()
    assert np.abs(pixels_for([1, 6, 8])[0] - PIXELS @ [0.299, 0.587, 0.114]).max() <= 0.51
    assert (pixels_for([6, 8, 3], with_alpha) == PIXELS).all()
    assert (pixels_for([6, 8, 4], with_alpha) == with_alpha).all()
    assert (pixels_for([6, 8, 1], grey.astype(np.uint16) * 257)[..., 0] == grey).all()
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    assert (pixels_for([8, 6, 3], save={"exif": exif}) == np.rot90(PIXELS, -1)).all()


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ([1, 6, 8, 3], {"scale": None}, "uint8 pixels.*--scale 1/255"),
        ([1, 3, 6, 3], {}, "--layout"),
        ([1, 48], {}, "not have the shape of one image"),
        ([1, 6, 8, 3], {"resize": 3}, "3x4, smaller than the model's 6x8"),
        ([1, 6, 8, 3], {"mean": (1, 2)}, "--mean has 2 numbers"),
    ],
)
def test_images_that_cannot_be_fitted(pixels_for, shape, options, message):
    with pytest.raises(DataError, match=message):
        pixels_for(shape, **options)


def test_a_folder_for_each_class(model_of, read, monkeypatch):
    for value in range(20):
        Path(f"d/class{value // 10}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), value).save(f"d/class{value // 10}/{value + 5}.PNG")
    Path("d/class1/loop").symlink_to("..")
    model = model_of(([1, 2, 2, 1], np.uint8))
    assert [np.max(record) for record in read("d", model)] == list(range(20))
    Path("d/class1/16.PNG").write_bytes(Path("d/class1/16.PNG").read_bytes()[:40])
    with pytest.raises(DataError, match=r"16.PNG': it cannot be read as an image"):
        read("d", model)
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(jaxrt.UnsupportedError, match="pip install pillow"):
        read("d", model)
