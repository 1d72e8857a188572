"""How far a real quantized model's outputs are from the float model's, on records that were not fitted."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..data.conversion import for_input
from ..graph import Tensor
from ..graph.batch import Batch
from ..ops.quantized.values import dequantize
from ..runtime.model import Model
from ..runtime.runner import RunOptions, output_runner

EXTREME = 1e18
"""A float value beyond this stands for infinity. No grid holds it, and its square is no float32."""


class Judge:
    def __init__(self, model: Model, records: Sequence[Batch], settings: RunOptions) -> None:
        self._inputs, self._records, self._settings = model.inputs, records, settings
        self._is_real = [tensor.type.is_float for tensor in model.outputs]
        self._expected = list(self._outputs(model))

    def error(self, model: Model) -> float:
        """The root of the mean, over the outputs, of the error's power over the float output's.

        For an output that is not real, such as a class number, the share of wrong values stands for that.
        """
        sums = np.zeros((len(self._is_real), 2))
        for expected, found in zip(self._expected, self._outputs(model), strict=True):
            sums += list(map(_noise_and_signal, expected, found, self._is_real))
        noise, signal = sums.T
        return float(np.sqrt(np.mean(noise / np.where(signal > 0, signal, 1))))

    def _outputs(self, model: Model) -> Iterator[list[np.ndarray]]:
        """Record by record, as real values."""
        runner = output_runner(model, self._settings)
        parts = (part for batch in self._records for part in batch.split(runner.batch_size(batch.shapes)))
        fed = (
            replace(part, inputs=tuple(map(for_input, part.inputs, self._inputs, model.inputs)))
            for part in parts
        )
        for batch, outputs in runner.stream(fed):
            for row in range(batch.count):
                yield [_real(np.asarray(y[row]), t) for y, t in zip(outputs, model.outputs, strict=True)]


def _real(values: np.ndarray, tensor: Tensor) -> np.ndarray:
    return dequantize(values, tensor) if tensor.is_quantized and tensor.dtype.itemsize <= 2 else values


def _noise_and_signal(expected: np.ndarray, found: np.ndarray, is_real: bool) -> tuple[float, float]:
    fits = expected.shape == found.shape  # a shape may depend on values
    if not is_real:
        return int(np.count_nonzero(expected != found)) if fits else expected.size, expected.size
    expected = expected.astype(np.float64)
    counts = abs(expected) < EXTREME
    signal = np.square(expected[counts]).sum()
    return np.nan_to_num(
        np.square(expected[counts] - found[counts]).sum(), nan=np.inf
    ) if fits else signal, signal
