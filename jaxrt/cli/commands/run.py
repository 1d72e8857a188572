"""`jaxrt run`"""

import time
from itertools import chain
from typing import Any

import click

from ...io.files import atomic_path, check_output
from ..options.data import data_options
from ..options.device import device_options, entry_options
from ..options.outputs import hdf5_name

FORMAT_VERSION = 1


@click.command(short_help="Run a model on a data set and save its outputs.")
@click.argument("model_path", metavar="MODEL")
@click.option(
    "-o", "--output", required=True, metavar="OUT.h5", callback=hdf5_name, help="Where the outputs go."
)
@data_options
@device_options
@entry_options
def command(
    model_path: str,
    output: str,
    data: Any,
    data_options: Any,
    device: str | None,
    batch_size: int | None,
    signature: str | None,
    subgraph: int | None,
    carry_state: bool,
) -> None:
    """Run every record through MODEL and write output i of record r to /value/{r}/{i}.

    Outputs keep their own type, so a quantized model's are its raw integers.

    \b
        jaxrt run model.circle --data inputs.h5 -o outputs.h5
    """
    check_output(output, [model_path, data])

    from ...io.hdf5.output import hdf5_output
    from ...pipelines.records import open_records
    from ...runtime.model import load
    from ...runtime.progress import Timing, progress_bar
    from ...runtime.runner import RunOptions, output_runner

    model = load(model_path, signature=signature, subgraph=subgraph)
    started = time.perf_counter()
    runner = output_runner(model, RunOptions(device, batch_size, carry_state))
    records = open_records(data, model, data_options)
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
            for row in range(batch.count):
                group = values.create_group(str(batch.start + row))
                for position, stacked in enumerate(outputs):
                    # HDF5 has no bfloat16, and float32 holds each such value exactly.
                    group[str(position)] = (
                        stacked[row].astype("f4") if stacked.dtype.kind == "V" else stacked[row]
                    )
                check()
            bar.update(batch.count)
        count = len(values)
    click.echo(Timing(count, runner.device, runner.compile_seconds, time.perf_counter() - started), err=True)
