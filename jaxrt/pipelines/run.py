"""Run a model on every record, and write the outputs as HDF5."""

import time
from itertools import chain
from typing import Any

import numpy as np
from h5py import h5d, h5g, h5p, h5s, h5t

from ..data.options import DataOptions
from ..graph.batch import Batch
from ..io.files import PathLike, atomic_path, check_output
from ..io.hdf5.output import hdf5_output
from ..runtime.model import Model, executable_of, load
from ..runtime.progress import Timing, progress_bar
from ..runtime.runner import RunOptions, output_runner
from .records import open_records

FORMAT_VERSION = 1


def run_to_file(
    model_path: PathLike,
    data: PathLike | None,
    output: PathLike,
    data_options: DataOptions | None = None,
    signature: str | None = None,
    subgraph: int | None = None,
    **run_options: Any,
) -> Timing:
    check_output(output, [model_path, data])
    model = load(model_path, signature=signature, subgraph=subgraph)
    return write_outputs(model, data, output, data_options, **run_options)


def write_outputs(
    model: Model, data: Any, output: PathLike, data_options: DataOptions | None = None, **run_options: Any
) -> Timing:
    """Output i of record r goes to /value/{r}/{i}, in its own type."""
    started = time.perf_counter()
    executable_of(model).program  # noqa: B018 (names the unsupported operators before any data is read)
    records = open_records(data, model, data_options)
    runner = output_runner(model, RunOptions(**run_options, total_records=records.count))
    results = runner.stream(records.batches(runner.batch_size))
    first = iter([next(results)])  # with no file to clean up yet, SIGTERM need not wait for the compiler
    with (
        atomic_path(output) as scratch,
        hdf5_output(scratch, "w") as (file, check),
        progress_bar(records.count, True) as bar,
    ):
        file.attrs["jaxrt_outputs_version"] = FORMAT_VERSION
        values = file.create_group("value")
        for batch, outputs in chain(first, results):
            # HDF5 has no bfloat16, and float32 holds each such value exactly.
            outputs = [stacked.astype("f4") if stacked.dtype.kind == "V" else stacked for stacked in outputs]
            _write_records(values.id, batch, outputs)
            check()
            bar.update(batch.count)
        count = len(values)
    return Timing(count, runner.device, runner.compile_seconds, time.perf_counter() - started)


def _write_records(parent: h5g.GroupID, batch: Batch, outputs: list[np.ndarray]) -> None:
    """With h5py's low-level calls, since the others take longer than a small model's inference."""
    for_groups, for_datasets = h5p.create(h5p.GROUP_CREATE), h5p.create(h5p.DATASET_CREATE)
    for settings in for_groups, for_datasets:
        settings.set_obj_track_times(False)
    forms = [(h5t.py_create(x.dtype, logical=True), h5s.create_simple(x.shape[1:])) for x in outputs]
    for row in range(batch.count):
        group = h5g.create(parent, b"%d" % (batch.start + row), gcpl=for_groups)
        for position, (stacked, (kind, space)) in enumerate(zip(outputs, forms, strict=True)):
            dataset = h5d.create(group, b"%d" % position, kind, space, for_datasets)
            dataset.write(h5s.ALL, h5s.ALL, np.asarray(stacked[row], order="C"), kind)
