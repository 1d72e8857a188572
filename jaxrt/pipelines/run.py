"""Run a model on every record, and write the outputs as HDF5."""

import time
from itertools import chain
from typing import Any

from ..data.options import DataOptions
from ..io.files import PathLike, atomic_path, check_output
from ..io.hdf5.output import hdf5_output
from ..runtime.model import executable_of, load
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
    """Output i of record r goes to /value/{r}/{i}, in its own type."""
    check_output(output, [model_path, data])
    model = load(model_path, signature=signature, subgraph=subgraph)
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
            for row in range(batch.count):
                group = values.create_group(str(batch.start + row))
                for position, stacked in enumerate(outputs):
                    group[str(position)] = stacked[row]
                check()
            bar.update(batch.count)
        count = len(values)
    return Timing(count, runner.device, runner.compile_seconds, time.perf_counter() - started)
