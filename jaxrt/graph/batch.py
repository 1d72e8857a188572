"""A batch of consecutive records, stacked into one array for each input."""

from dataclasses import dataclass

import numpy as np

Shapes = tuple[tuple[int, ...], ...]
"""The shape of each input in one record."""


@dataclass(frozen=True)
class Batch:
    """`count` consecutive records of equal shapes: an array per input, stacked on a new leading axis."""

    start: int
    count: int
    inputs: tuple[np.ndarray, ...]

    @property
    def shapes(self) -> Shapes:
        return tuple(array.shape[1:] for array in self.inputs)

    def split(self, size: int) -> list["Batch"]:
        return [
            Batch(
                self.start + row, min(size, self.count - row), tuple(x[row : row + size] for x in self.inputs)
            )
            for row in range(0, self.count, size)
        ]
