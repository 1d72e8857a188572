"""Read an image file as one record. Its size and channels follow the model's input."""

import math
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...errors import DataError
from ...graph import Tensor
from ...io.reading import content_of
from ..conversion import normalize, to_type
from ..inputs import Inputs
from ..options import DataOptions
from ..shapes import channel_axis, has_batch_axis, record_shape
from . import READERS
from .image_files import DEEP_WHITE, MODES, decode_image

_PRESET_SIDE, _PRESET_CROP = 224, 224 / 256


def is_image(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in READERS["images"].suffixes


def read_image(path: str, tensor: Tensor, inputs: Inputs) -> np.ndarray:
    options = inputs.options
    height, width, channels, axis = _geometry(tensor, options)
    if options.preset:
        height, width = (_PRESET_SIDE if side == -1 else side for side in (height, width))
    images = decode_image(content_of(path), channels, upright=not options.preset)  # torchvision ignores EXIF
    resize = partial(_resize_and_crop, height=height, width=width, options=options)
    pixels = _resize_with_alpha(images, resize) if len(images) == 4 else np.dstack(list(map(resize, images)))
    if options.bgr and channels > 1:
        pixels = pixels[..., [2, 1, 0, 3][:channels]]
    pixels = pixels[..., 0] if axis is None else np.moveaxis(pixels, -1, axis)
    return (
        inputs.convert_one(pixels, tensor)
        if pixels.dtype == np.uint8
        else _from_16_bits(pixels, tensor, inputs)
    )


def _from_16_bits(pixels: np.ndarray, tensor: Tensor, inputs: Inputs) -> np.ndarray:
    """White is 255 at every depth, so that one --scale fits them all; the finer steps are fractions."""
    pixels = pixels.clip(0, DEEP_WHITE).reshape(record_shape(pixels.shape, tensor))  # Resizing overshoots.
    levels = pixels.astype(np.float64) / (DEEP_WHITE / 255)
    is_real = tensor.type.is_float or tensor.is_quantized
    if inputs.scales(tensor, is_pixels=True):
        values = normalize(levels[None], tensor, inputs.options)
        return to_type(values if is_real else np.rint(values), tensor)[0]
    if tensor.dtype == np.uint16:
        return np.rint(pixels).astype(np.uint16)
    if not is_real and tensor.dtype.itemsize > 1:
        raise DataError(
            f"input {tensor.describe()} got 16-bit pixels: add --scale 257 for 0 to 65535, "
            "or --scale 1 for 0 to 255"
        )
    return inputs.convert_one(np.rint(levels).astype(np.uint8), tensor)


def _geometry(tensor: Tensor, options: DataOptions) -> tuple[int, int, int, int | None]:
    """Height and width (-1 for any), the number of channels, and their axis if they have one."""
    shape = tensor.signature
    is_grey_batch = len(shape) == 3 and has_batch_axis(tensor) and shape[-1] not in MODES
    if is_grey_batch or (len(shape) == 2 and not has_batch_axis(tensor)):
        return shape[-2], shape[-1], 1, None
    if len(shape) == 3 or (len(shape) == 4 and has_batch_axis(tensor)):
        axis = channel_axis(tensor, options.layout)
        height, width = shape[-3:-1] if axis == -1 else shape[-2:]
        if shape[axis] in MODES:
            return height, width, shape[axis], axis
    raise DataError(f"input {tensor.describe()} does not have the shape of one image with 1, 3 or 4 channels")


def _resize_and_crop(image: Any, height: int, width: int, options: DataOptions) -> Any:
    """Resize, then cut out the centre, with the rounding of torchvision's Resize and CenterCrop."""
    from PIL import Image

    rows, columns = _resized_shape(image.height, image.width, height, width, options)
    height, width = rows if height == -1 else height, columns if width == -1 else width
    if rows < height or columns < width:
        raise DataError(f"--resize makes it {rows}x{columns}, smaller than the model's {height}x{width}")
    if rows * columns > max(Image.MAX_IMAGE_PIXELS or math.inf, image.height * image.width):
        raise DataError(f"it is {image.height}x{image.width}, and resizing would make it {rows}x{columns}")
    image = image.resize((columns, rows), Image.Resampling[options.interpolation.upper()])
    top, left = round((rows - height) / 2), round((columns - width) / 2)
    return image.crop((left, top, left + width, top + height))


def _resize_with_alpha(planes: list[Any], resize: Callable[[Any], Any]) -> np.ndarray:
    """A transparent pixel lends its neighbours no colour, as in Pillow's own resizing of RGBA."""
    from PIL import Image

    weight = np.maximum(planes[3], np.float32(2**-10))  # Where all are transparent, they count alike.
    sums = np.dstack([resize(Image.fromarray(np.asarray(plane) * weight)) for plane in planes[:3]])
    total = np.atleast_3d(np.asarray(resize(Image.fromarray(weight))))
    return np.dstack([sums / np.where(total, total, 1), resize(planes[3])])


def _resized_shape(rows: int, columns: int, height: int, width: int, options: DataOptions) -> tuple[int, int]:
    if isinstance(options.resize, tuple | list):
        return options.resize[0], options.resize[1]
    if options.resize is not None:
        shorter = min(rows, columns)
        return options.resize * rows // shorter, options.resize * columns // shorter
    if height == width == -1:
        return rows, columns
    if share := options.crop_pct or (options.preset and _PRESET_CROP):
        height, width = (side if side == -1 else math.floor(side / share) for side in (height, width))
    elif not options.crop and -1 not in (height, width):
        return height, width
    # Just cover the model's size.
    if height * columns >= width * rows:
        return height, max(1, height * columns // rows)
    return max(1, width * rows // columns), width
