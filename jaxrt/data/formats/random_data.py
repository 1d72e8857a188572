"""Draw seeded random records from the distributions of ONE's record-minmax."""

import numpy as np

from ...errors import warn
from ...graph import Tensor
from ..conversion import whole_limits
from ..inputs import Inputs, Record
from ..sources import Indexed

_DEFAULT_COUNT = 3


def open_random(inputs: Inputs) -> Indexed:
    warn("the records are random: such ranges are for smoke tests only, and would quantize the model badly")

    def read(index: int) -> Record:
        generator = np.random.default_rng([inputs.options.seed, index])
        return tuple(_draw(generator, tensor) for tensor in inputs.tensors)

    return Indexed.of(inputs.options.limit or _DEFAULT_COUNT, read, lambda index: f"random record {index}")


def _draw(generator: np.random.Generator, tensor: Tensor) -> np.ndarray:
    shape = tuple(map(abs, tensor.shape))
    if tensor.dtype.kind not in "biu":
        return generator.uniform(-5, 5, shape).astype(tensor.dtype)
    lowest, highest = whole_limits(tensor)
    if not tensor.is_quantized:
        lowest, highest = 0, min(highest, 100)
    return generator.integers(lowest, highest, shape, tensor.dtype, endpoint=True)
