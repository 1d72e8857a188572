"""Stand in for ONE's circle-interpreter: run a model on one record of raw files."""

from ...errors import quoted
from ..process import prepare_jax
from .conventions import Flag, failing_with, stand_in

_FLAGS = [
    Flag("model_path", "The model."),
    Flag("input_prefix", "Input i is read from the file whose name is this followed by i."),
    Flag("output_prefix", "Output i is written to the file whose name is this followed by i."),
]


@stand_in("circle-interpreter", _FLAGS, usage_status=1)
def command(model_path: str, input_prefix: str, output_prefix: str) -> None:
    """Run one record of raw files, with ONE's flags.

    Each file holds a tensor's bytes in its own type, and nothing else.
    """
    from ...circle import read_graph
    from ...pipelines.run_raw import run_raw_files
    from ...runtime.model import Model

    prepare_jax()
    with failing_with(1, f"ERROR: Failed to load {quoted(model_path)}: "):
        model = Model(read_graph(model_path))
    run_raw_files(model, model_path, input_prefix, output_prefix)
