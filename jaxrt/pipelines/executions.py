"""Ranges as ONE's record-minmax keeps them: an entry each time a tensor is computed."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from ..calibration.measuring import facts_of
from ..calibration.statistics.details import Details
from ..calibration.statistics.recording import Recorder
from ..calibration.tally import Tally, warn_of_nan
from ..data.records import Records
from ..data.sources import Batches, SizeFor, Skip
from ..ranges.ranges import Ranges
from ..runtime.evaluator import numerics
from ..runtime.frame import Result, raise_faults
from ..runtime.model import Model, executable_of
from ..runtime.runner import RunOptions
from ..runtime.staging import Staged
from .calibrate import check_calibratable, record_ranges


@dataclass(frozen=True, kw_only=True)
class _Announced(Records):
    announce: Callable[[int, int], None]

    def batches(self, size_for: SizeFor, skip: Skip | None = None) -> Batches:
        for batch in super().batches(size_for, skip):
            self.announce(batch.start, batch.count)
            yield batch


def record_executions(model: Model, records: Records, announce: Callable[[int, int], None]) -> Ranges:
    """Without subgraphs, a row per record. With them, a record's row k holds each tensor's k-th execution.

    `announce` gets the first number and the count of the records that are taken up next.
    """
    check_calibratable(model)
    executable = executable_of(model)
    if len(executable.program.bodies) == 1:
        announced = _Announced(**vars(records), announce=announce)
        return record_ranges(model, announced, RunOptions(), progress=False)[0]

    recorder = Recorder()
    staged, pack = Staged(executable.program, recorder, each_execution=True), jax.jit(recorder.__call__)
    tally = Tally(model.graph, Details(model.graph, executable.entry, False, False))
    for record, inputs in enumerate(records):
        announce(record, 1)
        with numerics(executable.program):
            result, log = staged(executable.arguments(model.params), inputs, {})
            raise_faults(executable.program, result.faults, record)
            rows: dict[int, dict[Any, Any]] = defaultdict(dict)
            executions: dict[Any, int] = defaultdict(int)
            for place, note in (entry for notes in log for entry in notes.items()):
                rows[executions[place]][place] = replace(note, size=0)  # one compile, whatever the shapes
                executions[place] += 1
            for notes in rows.values():
                measured = jax.tree.map(lambda leaf: np.asarray(leaf)[None], pack(Result((), {}, notes, {})))
                if faults := tally.faults(np.array([record]), measured):
                    raise faults[record]
                tally.add(np.array([record]), measured)
    warn_of_nan(piece := tally.piece())
    return piece.ranges(model.graph, facts_of(model).fingerprint, False, False)
