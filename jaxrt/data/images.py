"""An image file as one record. Size, channels and their place come from the model's input."""

import math
import os
from typing import Any

import numpy as np

from ..errors import DataError, UnsupportedError, printable
from ..graph import Tensor
from .inputs import Inputs
from .options import DataOptions
from .shapes import channel_axis, has_batch_axis

_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}
_DECODERS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")  # Some of Pillow's others run programs.
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def is_image(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in _SUFFIXES


def read_image(path: str, tensor: Tensor, inputs: Inputs) -> np.ndarray:
    options = inputs.options
    height, width, channels, axis = _geometry(tensor, options)
    pixels = np.atleast_3d(np.asarray(_fit(_decode(path, channels, inputs), height, width, options)))
    if options.bgr and channels > 1:
        pixels = pixels[..., [2, 1, 0, 3][:channels]]
    return inputs.convert_one(pixels[..., 0] if axis is None else np.moveaxis(pixels, -1, axis), tensor)


def _geometry(tensor: Tensor, options: DataOptions) -> tuple[int, int, int, int | None]:
    """Height and width (-1 for any), the number of channels, and their axis if they have one."""
    shape = tensor.signature
    is_grey_batch = len(shape) == 3 and has_batch_axis(tensor) and shape[-1] not in _MODES
    if is_grey_batch or (len(shape) == 2 and not has_batch_axis(tensor)):
        return shape[-2], shape[-1], 1, None
    if len(shape) == 3 or (len(shape) == 4 and has_batch_axis(tensor)):
        axis = channel_axis(tensor, options.layout)
        height, width = shape[-3:-1] if axis == -1 else shape[-2:]
        if shape[axis] in _MODES:
            return height, width, shape[axis], axis
    raise DataError(f"input {tensor.describe()} does not have the shape of one image with 1, 3 or 4 channels")


def _decode(path: str, channels: int, inputs: Inputs) -> Any:
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise UnsupportedError("reading images needs Pillow: pip install pillow") from None
    try:
        with Image.open(path, formats=_DECODERS) as stored:
            stored.verify()  # Decoding passes over a PNG's checksums.
        with Image.open(path, formats=_DECODERS) as stored:
            if stored.format != "MPO" and getattr(stored, "is_animated", False):
                inputs.warn_once("only the first frame of an image with several is read")
            ImageOps.exif_transpose(stored, in_place=True)
            image: Any = stored
            # Pillow's own conversion would clip these at 255.
            if image.mode.startswith("I;16") or (image.mode == "I" and stored.format in ("PNG", "PPM")):
                inputs.warn_once("16-bit images are scaled to 8 bits; save them as .npy to keep their depth")
                image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
            elif image.mode in ("I", "F"):
                raise DataError("its 32-bit pixels have no fixed range; save them as .npy")
            if "transparency" in image.info:
                image = image.convert("RGBA")
            return image.convert(_MODES[channels])
    except DataError:
        raise
    except Exception as error:  # Pillow's decoders have no list of what they raise for a damaged file.
        raise DataError(f"it cannot be read as an image ({printable(str(error))[:300]})") from error


def _fit(image: Any, height: int, width: int, options: DataOptions) -> Any:
    """Resize, then cut out the centre, with the rounding of torchvision's Resize and CenterCrop."""
    from PIL import Image

    rows, columns = _resized(image.height, image.width, height, width, options)
    height, width = rows if height == -1 else height, columns if width == -1 else width
    if rows < height or columns < width:
        raise DataError(f"--resize makes it {rows}x{columns}, smaller than the model's {height}x{width}")
    if rows * columns > max(Image.MAX_IMAGE_PIXELS or math.inf, image.height * image.width):
        raise DataError(f"it is {image.height}x{image.width}, and resizing would make it {rows}x{columns}")
    image = image.resize((columns, rows), Image.Resampling[options.interpolation.upper()])
    top, left = round((rows - height) / 2), round((columns - width) / 2)
    return image.crop((left, top, left + width, top + height))


def _resized(rows: int, columns: int, height: int, width: int, options: DataOptions) -> tuple[int, int]:
    if isinstance(options.resize, tuple | list):
        return options.resize[0], options.resize[1]
    if options.resize is not None:
        shorter = min(rows, columns)
        return options.resize * rows // shorter, options.resize * columns // shorter
    if height == width == -1:
        return rows, columns
    if not options.crop and -1 not in (height, width):
        return height, width
    # Just cover the model's size.
    if height * columns >= width * rows:
        return height, max(1, height * columns // rows)
    return max(1, width * rows // columns), width
