"""Stand in for ONE's record-minmax: measure ranges and put them into a model."""

import click

from ...errors import JaxrtError, quoted
from ...ranges.estimators import Estimator
from ..process import prepare_jax
from .conventions import VERBOSE, Flag, stand_in

DATA_FORMATS = {
    "h5": "hdf5",
    "hdf5": "hdf5",
    "list": "list",
    "filelist": "list",
    "dir": "directory",
    "directory": "directory",
}
_RANDOM_RECORDS = 3
_FLAGS = [
    Flag("--input_model", "The float model.", required=True),
    Flag("--output_model", "The model to write, with min/max on its tensors.", required=True),
    Flag("--input_data", "The records. Without it, three random ones."),
    Flag("--input_data_format", f"One of {', '.join(DATA_FORMATS)}.", default="h5"),
    Flag("--mode", "percentile or moving_average.", default="percentile"),
    Flag("--min_percentile", "Percentile of the minima.", type=float, default=1.0),
    Flag("--max_percentile", "Percentile of the maxima.", type=float, default=99.0),
    Flag(
        "--moving_avg_batch",
        "Executions in each step of the moving average.",
        type=int,
        default=Estimator.moving_avg_batch,
    ),
    Flag("--moving_avg_const", "Weight of each new step.", type=float, default=Estimator.moving_avg_const),
    Flag("--num_threads", "Accepted for ONE's scripts; every core is used anyway.", type=int, default=1),
    Flag(
        "--generate_profile_data", "Accepted for ONE's scripts; the model keeps the tables it has.", values=0
    ),
    VERBOSE,
]


@stand_in("record-minmax", _FLAGS)
def command(
    input_model: str,
    output_model: str,
    input_data: str | None,
    input_data_format: str,
    mode: str,
    min_percentile: float,
    max_percentile: float,
    moving_avg_batch: int,
    moving_avg_const: float,
    num_threads: int,
    **_: bool,
) -> None:
    """Record ranges into a model, with ONE's flags."""
    from ...data.options import DataOptions
    from ...pipelines.record_minmax import record_minmax

    if num_threads < 1:
        raise JaxrtError("The number of threads must be greater than zero")
    if mode not in ("percentile", "moving_average"):
        raise JaxrtError(f"Unsupported mode {quoted(mode)}: expected percentile or moving_average")
    if input_data is not None and input_data_format not in DATA_FORMATS:
        raise JaxrtError(f"Unsupported input data format (supported formats: {', '.join(DATA_FORMATS)})")
    if not (0 <= min_percentile <= 100 and 0 <= max_percentile <= 100):
        raise JaxrtError("Percentile must be ranged from 0 to 100")
    estimator = Estimator(mode, min_percentile, max_percentile, moving_avg_batch, moving_avg_const)
    if input_data is None:
        options = DataOptions(format="random", limit=_RANDOM_RECORDS)
    else:
        options = DataOptions(format=DATA_FORMATS[input_data_format])

    def announce(start: int, count: int) -> None:
        if num_threads == 1:
            click.echo("\n".join(f"Recording {record}'th data" for record in range(start, start + count)))

    prepare_jax()
    count = record_minmax(input_model, input_data, options, output_model, estimator, announce)
    click.echo(f"Recording finished. Number of recorded data: {count}")
