"""Pictures of ranges, errors and graphs. They need matplotlib, which is the `plot` extra.

Each function returns a `matplotlib.figure.Figure`: a new one that pyplot does not know of, or the one that
holds `ax` if that is given. None changes a global setting.
"""

from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ..analysis.report.records import Report
from ..errors import JaxrtError
from ..io.files import PathLike
from ..ranges.ranges import Ranges, as_ranges
from ..runtime.model import AnyModel, as_model, executable_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["errors", "graph", "histogram", "ranges"]


def ranges(
    ranges: Ranges | PathLike,
    *,
    method: str | Mapping[str, Any] | None = "percentile",
    log: bool | None = None,
    ax: "Axes | None" = None,
) -> "Figure":
    """Each tensor's range along the model: over all records, in the median record, and as chosen.

    `method` is the name of one, a dict of `embed`'s arguments, or None. `log` makes the axis logarithmic on
    both sides of zero; by default it is so if the widths differ a great deal.
    """
    _need_matplotlib()
    from .extents import draw_ranges

    return draw_ranges(as_ranges(ranges), method, log, ax)


def histogram(
    source: Ranges | PathLike | Report,
    name: str,
    *,
    method: str | Mapping[str, Any] | Sequence[str | Mapping[str, Any]] | None = None,
    log: bool = True,
    ax: "Axes | None" = None,
) -> "Figure":
    """The values of the tensor `name`, where they are clipped, and what share of them is.

    A unique part of the name will do, and so will an operator's position, as in "op 12".

    From ranges with histograms, it shows what each `method` would choose: a name ("percentile" by default),
    a dict of `embed`'s arguments, or a list of those. From a report, it shows what the second model stores.
    `log` counts on a logarithmic axis, on which outliers show.

        jaxrt.plot.histogram(ranges, "conv1", method=["mse", {"max_percentile": 100}])
    """
    _need_matplotlib()
    from .values import draw_layer, draw_tensor

    if not isinstance(source, Report):
        return draw_tensor(as_ranges(source), name, "percentile" if method is None else method, log, ax)
    if method is not None:
        raise JaxrtError("a report holds the ranges that were chosen. To try a method, give `Ranges`.")
    return draw_layer(_with_layers(source), name, log, ax)


def errors(report: Report, *, ax: "Axes | None" = None) -> "Figure":
    """Each layer's signal-to-noise ratio, alone and accumulated, in the order that the layers run."""
    _need_matplotlib()
    from .noise import draw_errors

    return draw_errors(_with_layers(report), ax)


def graph(
    model: AnyModel,
    report: Report | None = None,
    *,
    ops: Iterable[int] | None = None,
    ax: "Axes | None" = None,
) -> "Figure":
    """The operators and what flows between them, with every subgraph that the model may run.

    A `report` in which the model is either side colours each operator by the error that it adds. `ops`
    draws only the operators at those positions, such as `range(40, 60)`. The model need not be able to run.
    """
    _need_matplotlib()
    from .diagram import draw_graph

    executable = executable_of(as_model(model))
    layers = () if report is None else _with_layers(report).layers
    return draw_graph(executable.graph, executable.entry, layers, ops, ax)


def _need_matplotlib() -> None:
    if find_spec("matplotlib") is None:
        raise JaxrtError("plots need matplotlib. Install jaxrt with its `plot` extra.")


def _with_layers(report: Report) -> Report:
    if not isinstance(report, Report):
        raise JaxrtError(f"expected a report from `jaxrt.compare`, not {type(report).__name__}")
    if not report.layers:
        raise JaxrtError(
            "the report has no layers. Compare without `outputs_only`, and with models that share names."
        )
    return report
