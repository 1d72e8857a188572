"""Stand in for ONE's minmax-embedder: put the ranges of a min/max file into a model."""

from ...errors import JaxrtError, ModelError
from ...io.files import check_output
from ...ranges.estimators import Estimator
from .conventions import Flag, failing_with, stand_in

_FLAGS = [
    Flag("--min_percentile", "Percentile of the runs' minima.", type=float, default=1.0),
    Flag("--max_percentile", "Percentile of the runs' maxima.", type=float, default=99.0),
    Flag("-o", "The model to write.", default="out.circle"),
    Flag("circle", "The float model."),
    Flag("minmax", "Its min/max HDF5 file, or onert's minmax.bin."),
]


@stand_in("minmax-embedder", _FLAGS, usage_status=1)
def command(min_percentile: float, max_percentile: float, o: str, circle: str, minmax: str) -> None:
    """Embed ranges, with ONE's flags."""
    from ...circle import read_graph, write_graph
    from ...ranges.embedding import embed_graph
    from ...ranges.ranges import Ranges

    with failing_with(1, prefix="", stderr=False):
        if not (0 <= min_percentile <= 100 and 0 <= max_percentile <= 100):
            raise JaxrtError("Percentile must be ranged from 0 to 100")
        check_output(o, [minmax])
        try:
            graph = read_graph(circle)
        except ModelError as error:
            raise ModelError(f"Input circle is invalid: {error}") from error
        estimator = Estimator(min_percentile=min_percentile, max_percentile=max_percentile)
        write_graph(embed_graph(graph, Ranges.load(minmax), estimator, like_embedder=True), o, tflite=False)
