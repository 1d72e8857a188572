"""Compare outputs as ONE's circle-eval-diff does: as they are stored, and with no value left out."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ..analysis.metrics import agreement, errors_of, mean_errors
from ..data.options import DataOptions
from ..data.records import Records
from ..errors import DataError, ModelError, UnsupportedError, quoted
from ..runtime.model import Model
from ..runtime.runner import RunOptions, output_runner
from .records import open_records

Compared = tuple[np.ndarray, np.ndarray, dict[str, float]]
"""One output in one record: each model's values, and ONE's metrics by name."""


def eval_diff(
    first: Model, second: Model, data: list[Any], options: DataOptions
) -> Iterator[Iterator[Compared]]:
    """Record by record. Each model has its own data. The models and the counts are checked at the call."""
    _check_outputs(first, second)
    ours, theirs = open_records(data[0], first, options), open_records(data[1], second, options)
    if ours.count != theirs.count:
        raise DataError(f"{ours.name} holds {ours.count} records, but {theirs.name} holds {theirs.count}")
    names = [tensor.name for tensor in first.outputs]
    records = enumerate(zip(_outputs(first, ours), _outputs(second, theirs), strict=True))
    return (map(partial(_compared, record), names, *both) for record, both in records)


@np.errstate(all="ignore")
def _compared(record: int, name: str, first: np.ndarray, second: np.ndarray) -> Compared:
    if first.shape != second.shape:
        found = f"{list(first.shape)} and {list(second.shape)} for {quoted(name)} in record {record}"
        raise ModelError(f"Output shape mismatch: {found}")
    if not first.size:
        return first, second, {}
    a, b = (values.astype(np.float64).reshape(1, -1) for values in (first, second))
    errors = errors_of(a, b, counts=lambda values: np.ones_like(values, bool))
    metrics = mean_errors(errors) | {f"top{k}_match": agreement(errors, k) for k in (1, 5) if k <= a.size}
    metrics["mape"] = 100 * abs((a - b) / a).mean(axis=1)
    return first, second, {name: values.item() for name, values in metrics.items()}


def _check_outputs(first: Model, second: Model) -> None:
    if len(first.outputs) != len(second.outputs):
        raise ModelError(
            f"Models have different output counts: {len(first.outputs)} and {len(second.outputs)}"
        )
    for a, b in zip(first.outputs, second.outputs, strict=True):
        if a.type is not b.type:
            raise ModelError(
                f"Output dtype mismatch: {a.describe()} and {b.describe()}. Use `jaxrt compare` for these."
            )
        if a.dtype.kind == "c":
            raise UnsupportedError(f"Unsupported data type: {a.describe()}. `jaxrt compare` takes it.")


def _outputs(model: Model, records: Records) -> Iterator[list[np.ndarray]]:
    runner = output_runner(model, RunOptions())
    for batch, outputs in runner.stream(records.batches(runner.batch_size)):
        for row in range(batch.count):
            yield [stacked[row, ...] for stacked in outputs]
