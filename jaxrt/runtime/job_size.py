"""Fit the compiled program to the size of the job.

Only the model and the job's total of records count, never a clock or what is cached, so that a resumed
run and a shard round as the whole run does.
"""

import math
from dataclasses import dataclass, replace

from ..backends.devices import core_count
from ..backends.tiling import Tiling
from ..graph import Graph, Operator, Subgraph

# Roughly what one core gets through in a second.
_PRODUCTS, _VALUES = 5e10, 1e9
_BRIEF_SECONDS = 1.0  # for a job
_LARGE_SECONDS = 0.02  # for a record
_FEW_CORES = 4


@dataclass(frozen=True)
class Job:
    records: int | None  # None if not known
    record_seconds: float  # an estimate for one core; infinite if the graph does not tell

    @property
    def is_brief(self) -> bool:
        """Whether running the records is sure to take less time than compiling for them."""
        return self.records is not None and self.records * self.record_seconds < _BRIEF_SECONDS


def job_of(graph: Graph, entry: int, records: int | None) -> Job:
    subgraph = graph.subgraphs[entry]
    has_open_shapes = any(-1 in tensor.signature[1:] for tensor in subgraph.input_tensors)
    if has_open_shapes or len(graph.reachable(entry)) > 1:
        return Job(records, math.inf)
    return Job(records, sum(_seconds(subgraph, op) for op in subgraph.operators))


def fitted(tiling: Tiling, job: Job) -> Tiling:
    """A CPU's tiling, changed if it would leave cores idle."""
    cores = core_count()
    if job.records is None:
        # The records may be too few for many cores, and large operators lose little by being shared.
        return replace(tiling, one_thread=cores <= _FEW_CORES or job.record_seconds < _LARGE_SECONDS)
    if job.records == 1 or (job.records < cores and not job.is_brief):
        return Tiling(1, 1, one_thread=False)
    if job.is_brief:  # it loses little, and keeps the code that serves for other numbers of records too
        return tiling
    size = min(tiling.size, 1 << (job.records // cores).bit_length() - 1)
    return Tiling(size, min(size, tiling.width))


def _seconds(subgraph: Subgraph, op: Operator) -> float:
    values = sum(subgraph.tensors[index].size for index in op.outputs if index >= 0)
    terms = 0  # of the sum behind each value
    if op.kind in ("CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED") and len(op.inputs) > 1:
        terms = math.prod(subgraph.tensors[op.inputs[1]].shape[1:])
    elif op.kind == "BATCH_MATMUL":
        terms = math.prod(subgraph.tensors[op.inputs[0]].shape[-1:])
    return values / _VALUES + values * terms / _PRODUCTS
