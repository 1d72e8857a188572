"""Decode an image file: upright, with the channels asked for, and at its full depth."""

import io
from typing import Any

import numpy as np

from ...errors import DataError, UnsupportedError, printable

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
DEEP_WHITE = 65535
_DECODERS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")  # Some of Pillow's others run programs.
_SUBFILE_TYPE, _BITS, _PHOTOMETRIC, _ORIENTATION, _PLANAR, _EXTRA_SAMPLES = 254, 258, 262, 274, 284, 338
_LUMA = (0.299, 0.587, 0.114)


def decode_image(content: bytes, channels: int, *, upright: bool = True) -> list[Any]:
    """One 8-bit Pillow image; or, of a deeper picture, a float image for each channel, up to DEEP_WHITE."""
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise UnsupportedError("reading images needs Pillow: pip install pillow") from None
    try:
        # Never by its path: Pillow then maps the file, which scrambles a TIFF that lies on its side.
        with Image.open(io.BytesIO(content), formats=_DECODERS) as stored:
            stored.verify()  # Decoding passes over a PNG's checksums.
        image: Any = Image.open(io.BytesIO(content), formats=_DECODERS)
        _require_one_picture(image)
        if (samples := _deep_samples(image, content)) is None:
            if upright:
                ImageOps.exif_transpose(image, in_place=True)
            return [
                (image.convert("RGBA") if "transparency" in image.info else image).convert(MODES[channels])
            ]
        planes = [Image.fromarray(plane.astype(np.float32)) for plane in _as_channels(samples, channels)]
        for plane in planes:  # Pillow drops the tag of a TIFF that it has turned itself.
            plane.getexif()[_ORIENTATION] = image.getexif().get(_ORIENTATION, 1)
            ImageOps.exif_transpose(plane, in_place=True)
        return planes
    except (DataError, UnsupportedError):
        raise
    except Exception as error:  # The decoders have no list of what they raise for a damaged file.
        reason = "its format is unknown" if isinstance(error, Image.UnidentifiedImageError) else str(error)
        raise DataError(f"it cannot be read as an image ({printable(reason)[:300]})") from error


def _require_one_picture(image: Any) -> None:
    """A camera's JPEG or TIFF may hold previews besides its picture."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return
    if image.format == "TIFF":
        image.seek(1)
        if image.tag_v2.get(_SUBFILE_TYPE, 0) & 1:
            return image.seek(0)
    raise DataError("it has several frames or pages, expected one picture. Save each as a file of its own")


def _deep_samples(image: Any, content: bytes) -> np.ndarray | None:
    """Grey or RGB, then any alpha, as [height, width, channels]. None if 8 bits hold the picture."""
    tags = image.tag_v2 if image.format == "TIFF" else {}
    if image.mode == "F" or (image.mode == "I" and tags):
        raise DataError("its signed or 32-bit pixels have no fixed range; save them as .npy")
    bits = tags.get(_BITS, (1,))[0]
    if image.mode.startswith("I"):
        grey = np.atleast_3d(np.asarray(image)) * (DEEP_WHITE / (2**bits - 1) if tags else 1.0)
        if "transparency" in image.info:
            return np.dstack([grey, DEEP_WHITE * (grey != image.info["transparency"])])
        return DEEP_WHITE - grey if tags.get(_PHOTOMETRIC) == 0 else grey
    # Of colours, Pillow keeps only 8 bits.
    if image.format == "PNG" and image.tile[0][3].endswith(";16B"):
        return _codecs().png_decode(content)
    if bits == 16:
        return _tiff_colours(_codecs().tiff_decode(content).astype(np.float64), image)
    if image.format == "PPM" and image.mode == "RGB":
        decoder, _, start, arguments = image.tile[0]
        if decoder != "raw" and (white := arguments[-1]) > 255:
            body, count = content[start:], 3 * image.height * image.width
            values = np.frombuffer(body, ">u2", count) if decoder == "ppm" else np.array(body.split(), int)
            return values.reshape(image.height, image.width, 3) * (DEEP_WHITE / white)
    return None


def _codecs() -> Any:
    try:
        import imagecodecs
    except ImportError:
        raise UnsupportedError("reading 16-bit colour needs imagecodecs: pip install imagecodecs") from None
    return imagecodecs


def _tiff_colours(samples: np.ndarray, image: Any) -> np.ndarray:
    if image.tag_v2.get(_PLANAR) == 2:
        samples = np.moveaxis(samples, 0, -1)
    if image.mode == "CMYK":
        return (DEEP_WHITE - samples[..., :3]) * (1 - samples[..., 3:4] / DEEP_WHITE)
    if image.tag_v2.get(_EXTRA_SAMPLES) == (1,):  # The colours are multiplied by alpha.
        samples[..., :3] *= DEEP_WHITE / np.maximum(samples[..., 3:], 1)
    return samples[..., : len(image.mode)]


def _as_channels(samples: np.ndarray, channels: int) -> list[np.ndarray]:
    planes = list(np.moveaxis(samples, -1, 0))
    alpha = planes.pop() if len(planes) in (2, 4) else np.broadcast_to(DEEP_WHITE, planes[0].shape)
    if channels == 1:
        return planes if len(planes) == 1 else [samples[..., :3] @ _LUMA]
    return [*(planes * 3)[:3], alpha][:channels]
