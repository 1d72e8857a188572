"""Score a model's outputs against the float model's, on records that are kept in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...analysis.measures import Fence
from ...calibration.statistics.shortcuts import BOUND
from ...data.conversion import for_input
from ...data.records import Records
from ...errors import DataError, JaxrtError, UnsupportedError, quoted, warn
from ...graph import Tensor
from ...graph.batch import Batch
from ...ops.quantized.values import dequantize
from ...runtime.model import Model
from ...runtime.runner import Runner, RunOptions, output_runner
from .budget import Score
from .simulation import outputs_of

Outputs = str | int | Sequence[str | int] | None
_GLANCE = 32  # records


def judged_outputs(model: Model, wanted: Outputs) -> list[int]:
    """The positions of the outputs that count: those given by name or position, or every float one."""
    tensors = model.outputs
    floats = [position for position, tensor in enumerate(tensors) if tensor.type.is_float]
    known = ", ".join(f"{position}: {tensor.describe()}" for position, tensor in enumerate(tensors))
    if not floats:
        raise UnsupportedError(
            f"the model has no float output to measure the error of; it has {known}. "
            "Export it with the scores as an output."
        )
    positions = []
    for key in wanted if isinstance(wanted, list | tuple) else [] if wanted is None else [wanted]:
        matches = [p for p in floats if tensors[p].name == key] or [p for p in floats if str(p) == str(key)]
        if not matches:
            raise JaxrtError(f"the model has no float output {quoted(str(key))}; it has {known}")
        positions += matches
    return sorted(set(positions)) or floats


class Judge:
    def __init__(
        self, model: Model, records: Records, positions: Sequence[int], settings: RunOptions
    ) -> None:
        self._inputs, self._positions, self.settings = model.inputs, positions, settings
        runner = output_runner(model, settings)
        self._batches: list[Batch] = []
        self._expected: dict[int, list[np.ndarray]] = {}
        for batch, outputs in runner.stream(records.batches(runner.batch_size)):
            self._batches.append(batch)
            self._expected.update(self._by_record(batch, outputs))
        self.count = len(self._expected)
        for column, position in enumerate(positions):
            if not any((abs(row[column]) < BOUND).any() for row in self._expected.values()):
                raise DataError(
                    f"output {model.outputs[position].describe()} has no finite value on {records.name}, so "
                    "its error cannot be measured. Check the data, or choose other outputs."
                )

    @property
    def can_glance(self) -> bool:
        return self.count >= 2 * _GLANCE

    def simulated(self, runner: Runner, *, glance: bool = False) -> Score:
        """A `glance` takes only the first records."""
        return self._score(runner, _first(self._batches, _GLANCE) if glance else self._batches, ())

    def real(self, quantized: Model) -> Score:
        """Of the integer model, run in its own arithmetic."""
        batches = [
            replace(batch, inputs=tuple(map(for_input, batch.inputs, self._inputs, quantized.inputs)))
            for batch in self._batches
        ]
        return self._score(Runner(quantized, Fence(), outputs_of, self.settings), batches, quantized.outputs)

    def _score(self, runner: Runner, batches: Sequence[Batch], tensors: Sequence[Tensor]) -> Score:
        figures = []
        try:
            for batch, outputs in runner.stream(batches):
                if tensors:
                    outputs = list(map(_real, outputs, tensors))
                for record, found in self._by_record(batch, outputs):
                    figures.append(list(map(_compared, self._expected[record], found)))
        except DataError as error:  # the float model ran these records, so rounding is to blame
            if tensors:
                warn(f"a candidate fails in integers, and counts as missing the budget: {error}")
            return Score(-1.0, np.inf)
        cosines, errors = np.mean(figures, axis=0).T
        return Score(float(cosines.min()), float(errors.mean()))

    def _by_record(self, batch: Batch, outputs: Sequence[Any]) -> Iterator[tuple[int, list[np.ndarray]]]:
        for row in range(batch.count):
            yield batch.start + row, [np.ravel(outputs[position][row]) for position in self._positions]


def _first(batches: Sequence[Batch], count: int) -> list[Batch]:
    stop = batches[0].start + count
    return [batch.split(stop - batch.start)[0] for batch in batches if batch.start < stop]


def _real(values: np.ndarray, tensor: Tensor) -> np.ndarray:
    return dequantize(values, tensor) if tensor.is_quantized else values


def _compared(expected: np.ndarray, found: np.ndarray) -> tuple[float, float]:
    """The cosine and the mean absolute error, leaving out where the float model has no ordinary number."""
    if expected.shape != found.shape:
        return -1.0, np.inf
    expected, found = expected.astype(np.float64), found.astype(np.float64)
    if not (kept := abs(expected) < BOUND).all():
        expected, found = expected[kept], found[kept]
    if not np.isfinite(found).all():
        return -1.0, np.inf
    if np.array_equal(expected, found):
        return 1.0, 0.0
    lengths = np.sqrt(np.square(expected).sum() * np.square(found).sum())
    return (expected * found).sum() / lengths if lengths else 0.0, abs(expected - found).mean()
