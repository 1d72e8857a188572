"""Match arrays to a model's inputs and convert them, as the user's options say."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import DataError, UnsupportedError, quoted, warn
from ..graph import Graph, Tensor
from ..graph.batch import Batch, PixelTable
from ..graph.names import input_positions
from .buffers import in_pieces
from .catalog import is_label_name
from .conversion import normalize, pixel_table, to_type
from .options import DataOptions
from .shapes import record_shape

Record = tuple[np.ndarray, ...]
"""An array for each input, in its exact type and rank."""

IMAGE_OPTIONS = ("preset", "resize", "crop", "crop_pct", "interpolation", "bgr")
_DEFAULTS = DataOptions()


class Inputs:
    """What every reader is given: the model's input tensors, their names, and the options."""

    def __init__(
        self,
        graph: Graph,
        entry: int,
        options: DataOptions,
        working_directory: str = "",
        skips_bad: bool = False,
    ) -> None:
        self.tensors = graph.subgraphs[entry].input_tensors
        self.outputs = graph.subgraphs[entry].output_tensors
        self.options = options
        self.stop = None if options.part else options.limit  # A reader need not look at records past it.
        self.working_directory = working_directory  # where a list's names start; "" for this process's own
        self.skips_bad = skips_bad  # then a fault of one record must wait until that record is read
        self.signatures = {signature.key: signature.subgraph == entry for signature in graph.signatures}
        self.positions = input_positions(graph, entry)
        self._tables: dict[int, PixelTable] = {}  # by tensor: `convert` leaves pixels for these as they are
        self._warned: set[str] = set()
        self._unscaled: set[int] = set()
        for tensor in self.tensors:
            if not tensor.type.is_numeric:
                raise UnsupportedError(f"records cannot hold values for input {tensor.describe()}")
        self.bound = {str(key): self._position(name) for key, name in options.bind.items()}

    @property
    def takes(self) -> str:
        described = ", ".join(tensor.describe() for tensor in self.tensors)
        return f"the model takes {len(self.tensors)} input(s){': ' if described else ''}{described}"

    def convert(self, stacked: np.ndarray, tensor: Tensor) -> np.ndarray:
        is_scaled = self.scales(tensor, is_pixels=stacked.dtype == np.uint8)
        if not is_scaled and stacked.dtype == tensor.dtype:
            return to_type(stacked, tensor)
        if stacked.dtype == np.uint8 and (table := self._tables.get(tensor.index)):
            sides = zip(table.shape[::-1], stacked.shape[:0:-1], strict=False)
            if all(channels in (1, side) for channels, side in sides):
                return stacked

        def convert(part: np.ndarray) -> np.ndarray:
            return to_type(normalize(part, tensor, self.options) if is_scaled else part, tensor)

        return in_pieces(convert, stacked)

    def keep_pixels(self) -> None:
        """From now on, leave it to `with_tables` to say what uint8 pixels for a float32 input stand for."""
        for tensor in self.tensors if self.options.scale is not None else ():
            if tensor.dtype == np.float32 and not tensor.is_quantized:
                with suppress(DataError):  # `convert` then refuses the records to which that applies
                    self._tables[tensor.index] = pixel_table(tensor, self.options)

    def with_tables(self, batch: Batch) -> Batch:
        if not self._tables:
            return batch
        tables = tuple(
            (position, self._tables[tensor.index])
            for position, (array, tensor) in enumerate(zip(batch.inputs, self.tensors, strict=True))
            if array.dtype == np.uint8 and tensor.index in self._tables
        )
        return replace(batch, tables=tables)

    def scales(self, tensor: Tensor, *, is_pixels: bool) -> bool:
        """Whether --scale applies. Among several inputs it is for pixels alone, and must find some."""
        if self.options.scale is None:
            return False
        if len(self.tensors) == 1 or (is_pixels and (tensor.type.is_float or tensor.is_quantized)):
            return True
        self._unscaled.add(tensor.index)
        if len(self._unscaled) == len(self.tensors):
            raise DataError(
                "with several inputs, --scale is for images and uint8 pixels alone, and no input gets any. "
                "Scale the values before you save them, and leave it out"
            )
        self.warn_once(f"with several inputs, --scale is for pixels alone: {tensor.describe()} is not scaled")
        return False

    def convert_one(self, array: np.ndarray, tensor: Tensor) -> np.ndarray:
        """Convert an array that is one record whatever its shape."""
        stacked = array.reshape((1, *record_shape(array.shape, tensor)))
        return self.convert(stacked, tensor)[0, ...]

    def keys_in_order(self, keys: Collection[Any]) -> list[Any]:
        """For each input, the key that holds it: by `bind`, by name, or by position (0 or arr_0).

        A key such as `labels` or `y` feeds an input only by name, or if it is the only one.
        """
        count = len(self.tensors)
        numbered = {f"{prefix}{i}": i for i in range(count) for prefix in ("", "arr_")}
        named = {key: self.bound[str(key)] for key in keys if str(key) in self.bound}
        for table in (self.positions, numbered):
            taken = set(named.values())
            for key in keys:
                position = key if isinstance(key, int) else table.get(key, -1)
                if key not in named and position in range(count) and position not in taken:
                    named[key] = position
        if len(keys) == count == 1:
            return list(keys)
        unused = [key for key in keys if key not in named and not is_label_name(key)]
        if count == len(unused) == 1 and not named:
            return unused
        listed = ", ".join(quoted(str(key)) for key in keys) or "none"
        if sorted(named.values()) != list(range(count)):
            raise DataError(
                f"its keys are {listed}, but {self.takes}. Name each array after its input, "
                "or add --bind KEY=INPUT (DataOptions(bind=...) in Python)"
            )
        if unused and not self.bound:
            self.warn_once(f"no input is named {', '.join(quoted(str(key)) for key in unused)}: left out")
        return sorted(named, key=named.__getitem__)

    def refuse_options(self, names: Collection[str], what: str) -> None:
        """Refuse options that would have no effect on `what`: the ranges would hide that mistake."""
        for name in names:
            if getattr(self.options, name) != getattr(_DEFAULTS, name):
                raise DataError(f"--{name.replace('_', '-')} does not apply to {what}; leave it out")

    def warn_once(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self._warned:
            self._warned.add(topic or message)
            warn(message)

    def _position(self, name: str | int) -> int:
        if isinstance(name, str) and name in self.positions:
            return self.positions[name]
        if str(name) in map(str, range(len(self.tensors))):
            return int(name)
        raise DataError(f"--bind names input {quoted(str(name))}, but {self.takes}")


@contextmanager
def located(place: str) -> Iterator[None]:
    """Say where a failure happened. `place` is ready to print."""
    try:
        yield
    except (DataError, OSError) as error:
        raise error_at(place, error) from error


def error_at(place: str, error: Exception) -> DataError:
    reason = getattr(error, "strerror", None) or str(error)
    return DataError(f"{place}: {reason}" if place else reason)
