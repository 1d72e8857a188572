"""Tell from an array's shape whether it is one record or several, with or without the batch axis."""

from ..errors import DataError
from ..graph import Tensor

Shape = tuple[int, ...]
_CHANNEL_COUNTS = (1, 3, 4)


def record_shape(shape: Shape, tensor: Tensor) -> Shape:
    """The input's shape for what is known to be one record. Only a batch axis of 1 is ever added."""
    found = _as_record(shape, tensor)
    if found is None:
        raise shape_error(shape, tensor)
    return found


def split_records(shape: Shape, tensor: Tensor) -> tuple[int | None, Shape]:
    """How many records the leading axis counts (None if the array is one), and each record's shape."""
    rest = _as_record(shape[1:], tensor) if shape else None
    if rest is not None:
        return shape[0], rest
    return None, record_shape(shape, tensor)


def has_batch_axis(tensor: Tensor) -> bool:
    return tensor.signature[:1] in ((1,), (-1,))


def channel_axis(tensor: Tensor, layout: str | None) -> int:
    """-1 or -3, for an input of rank 3 or 4."""
    if layout:
        return -1 if layout == "nhwc" else -3
    axes = [axis for axis in (-1, -3) if tensor.signature[axis] in _CHANNEL_COUNTS]
    if len(axes) != 1:
        raise DataError(
            f"the shape of input {tensor.describe()} does not tell which axis holds the channels; "
            "add --layout nhwc or --layout nchw"
        )
    return axes[0]


def shape_error(shape: Shape, tensor: Tensor) -> DataError:
    message = f"input {tensor.describe()} got shape {list(shape)}"
    if len(shape) >= 3:
        outer, (a, b, c) = shape[:-3], shape[-3:]
        for turned, found, wanted, axes in (
            ((b, c, a), "channels first (NCHW)", "last (NHWC)", "-3, -1"),
            ((c, a, b), "channels last (NHWC)", "first (NCHW)", "-1, -3"),
        ):
            if not _fits(shape, tensor) and _fits(outer + turned, tensor):
                return DataError(
                    f"{message}. The data has its {found} and the model wants them {wanted}: "
                    f"transpose it with numpy.moveaxis(x, {axes})"
                )
    if _fits(shape, tensor) and _as_record(shape, tensor) is None:
        return DataError(f"{message}, but this is a place for one record: store each record on its own")
    return DataError(f"{message}. Nothing is reshaped: give the values in the input's shape")


def _as_record(shape: Shape, tensor: Tensor) -> Shape | None:
    if tensor.accepts_shape(shape):
        return shape
    return (1, *shape) if has_batch_axis(tensor) and tensor.accepts_shape((1, *shape)) else None


def _fits(shape: Shape, tensor: Tensor) -> bool:
    return _as_record(shape, tensor) is not None or _as_record(shape[1:], tensor) is not None
