"""Record ranges as ONE's record-minmax does: an entry each time that a tensor is computed."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from ..calibration.accumulator import Accumulator
from ..calibration.finishing import report, to_ranges
from ..calibration.measuring import fingerprint_and_plan
from ..calibration.results import Collector
from ..calibration.statistics.observer import Observer
from ..circle import read_graph, write_graph
from ..data.options import DataOptions
from ..data.records import Records
from ..data.sources import Batches, SizeFor, Skip
from ..graph.batch import Batch
from ..io.files import check_output
from ..quantization.preparation import require_float
from ..ranges.embedding import embed_graph
from ..ranges.estimators import Estimator
from ..ranges.ranges import Ranges
from ..runtime.evaluator import numerics
from ..runtime.frame import Result, raise_faults
from ..runtime.model import Model, executable_of
from ..runtime.runner import Attempt
from ..runtime.staging import Staged
from .calibrate import calibrate
from .records import open_records

Announce = Callable[[int, int], None]
"""Gets the first number and the count of the records that are taken up next."""


def record_minmax(
    path: str, data: str | None, options: DataOptions, output: str, estimator: Estimator, announce: Announce
) -> int:
    """Write the model with its ranges embedded. Returns the number of records."""
    check_output(output, [data])
    model = Model(read_graph(path))
    require_float(model.graph, "record-minmax", "`jaxrt calibrate` and `jaxrt quantize` take such a model.")
    ranges = record_executions(model, open_records(data, model, options), announce)
    write_graph(embed_graph(model.graph, ranges, estimator), output)
    return ranges.records[-1] + 1


@dataclass(frozen=True, kw_only=True)
class _Announced(Records):
    announce: Announce

    def batches(self, size_for: SizeFor, skip: Skip | None = None) -> Batches:
        for batch in super().batches(size_for, skip):
            self.announce(batch.start, batch.count)
            yield batch


def record_executions(model: Model, records: Records, announce: Announce) -> Ranges:
    """Without subgraphs, a row per record. With them, a record's row k holds each tensor's k-th execution."""
    executable = executable_of(model)
    if len(executable.program.bodies) == 1:
        return calibrate(model, _Announced(**vars(records), announce=announce))

    observer = Observer()
    staged, pack = Staged(executable.program, observer, each_execution=True), jax.jit(observer.__call__)
    totals = Accumulator(model.graph, (), collector := Collector())
    for record, inputs in enumerate(records):
        announce(record, 1)
        with numerics(executable.program):
            result, log = staged(executable.arguments(model.params), inputs, {})
            raise_faults(executable.program, result.faults, record)
            rows: dict[int, dict[Any, Any]] = defaultdict(dict)
            executions: dict[Any, int] = defaultdict(int)
            for place, (note,) in (entry for notes in log for entry in notes.items()):
                rows[executions[place]][place] = (replace(note, size=0),)  # one compile for all shapes
                executions[place] += 1
            for notes in rows.values():
                packed = jax.tree.map(lambda leaf: np.asarray(leaf)[None], pack(Result((), {}, notes, {})))
                totals.update(Attempt(Batch(record, 1, ()), packed, {}), 0, {})
    totals.flush()
    report(collector.parts[0])
    return to_ranges(collector.parts[0], model.graph, fingerprint_and_plan(model)[0])
