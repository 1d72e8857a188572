"""A batch of consecutive records, stacked into one array for each input."""

from dataclasses import dataclass
from typing import Any

import numpy as np

Shapes = tuple[tuple[int, ...], ...]
"""The shape of each input in one record."""


@dataclass(frozen=True)
class PixelTable:
    """The float32 value of each of the 256 levels in each channel. A lookup has the same bits anywhere."""

    values: bytes  # channel by channel
    shape: tuple[int, ...]  # of the channels, to broadcast against a record

    def look_up(self, pixels: Any, xp: Any = np) -> Any:
        values = np.frombuffer(self.values, np.float32)
        starts = np.arange(0, values.size, 256, dtype=np.int32).reshape(self.shape)
        return xp.take(values, pixels.astype(np.int32) + starts, mode="clip")


Tables = tuple[tuple[int, PixelTable], ...]
"""The positions of the inputs that are still uint8 pixels, each with its table."""


def looked_up(inputs: tuple[Any, ...], tables: Tables, xp: Any = np) -> tuple[Any, ...]:
    found = dict(tables)
    return tuple(found[i].look_up(x, xp) if i in found else x for i, x in enumerate(inputs))


@dataclass(frozen=True)
class Batch:
    """`count` consecutive records of equal shapes: an array per input, stacked on a new leading axis."""

    start: int
    count: int
    inputs: tuple[np.ndarray, ...]
    tables: Tables = ()  # only for a caller that has asked for pixels

    @property
    def shapes(self) -> Shapes:
        return tuple(array.shape[1:] for array in self.inputs)

    def normalized(self) -> "Batch":
        return Batch(self.start, self.count, looked_up(self.inputs, self.tables)) if self.tables else self

    def split(self, size: int) -> list["Batch"]:
        return [
            Batch(
                self.start + row,
                min(size, self.count - row),
                tuple(x[row : row + size] for x in self.inputs),
                self.tables,
            )
            for row in range(0, self.count, size)
        ]
