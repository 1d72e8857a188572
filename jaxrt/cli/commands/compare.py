"""Compare two models on the same records: `jaxrt compare`."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from ...errors import quoted
from ...io.files import check_output
from ..options.data import data_options
from ..options.device import device_options, entry_options
from ..options.headings import WithHeadings, heading

if TYPE_CHECKING:
    from ...analysis.report.records import Report

BELOW_THRESHOLD = 3


def _a_number(_context: click.Context, _parameter: click.Parameter, value: float | None) -> float | None:
    if value is not None and math.isnan(value):
        raise click.BadParameter("got nan, expected a number")
    return value


@click.command(
    cls=WithHeadings, short_help="Run two models side by side, and say which layer adds the most error."
)
@click.argument("first")
@click.argument("second")
@click.option("--labels", metavar="LABELS", help="Adds accuracy. Default: those of the data, if they fit.")
@click.option("--html", metavar="REPORT.html", help="Also write the report as one self-contained page.")
@click.option("--json", "as_json", is_flag=True, help="Print the whole report as JSON instead of tables.")
@click.option(
    "--worst", type=click.IntRange(0), default=10, show_default=True, metavar="N", help="Layers to print."
)
@click.option("--outputs-only", is_flag=True, help="Leave the layers out, which is quicker.")
@click.option(
    "--min-snr",
    type=float,
    callback=_a_number,
    metavar="DB",
    help="Exit with 3 if an output's signal-to-noise ratio is lower.",
)
@click.option(
    "--max-accuracy-drop",
    type=float,
    callback=_a_number,
    metavar="POINTS",
    help="Exit with 3 if SECOND loses more percentage points of accuracy.",
)
@heading("Reading the data")
@data_options
@heading("Running")
@device_options
@entry_options
def command(
    first: str,
    second: str,
    data: Any,
    labels: str | None,
    html: str | None,
    as_json: bool,
    worst: int,
    min_snr: float | None,
    max_accuracy_drop: float | None,
    signature: str | None,
    subgraph: int | None,
    **options: Any,
) -> int:
    """Measure how far SECOND is from FIRST, at each output and at each layer whose name both have.

    Either model may be float, fake-quantized or integer. Layers are ranked by the error that each adds by
    itself. A higher signal-to-noise ratio is better: 6 dB is one bit.

    \b
        jaxrt compare model.circle quantized.circle --data inputs.h5 --html report.html
    """
    if html:
        check_output(html, [first, second, data, labels])

    from ...analysis.report.records import as_text
    from ...pipelines.compare import timed_compare
    from ...runtime.model import load

    ours, theirs = (load(path, signature=signature, subgraph=subgraph) for path in (first, second))
    report, timing = timed_compare(ours, theirs, data, labels, progress=True, **options)
    if max_accuracy_drop is not None and all(output.first_accuracy is None for output in report.outputs):
        raise click.UsageError("--max-accuracy-drop needs --labels, or data with labels that fit the models.")
    report = replace(report, first=first, second=second)
    click.echo(report.to_json() if as_json else as_text(report, worst))
    if html:
        report.save_html(html)
    click.echo(timing, err=True)
    failures = list(_failures(report, min_snr, max_accuracy_drop))
    for failure in failures:
        click.echo(f"failed: {failure}", err=True)
    return BELOW_THRESHOLD if failures else 0


def _failures(report: "Report", min_snr: float | None, max_drop: float | None) -> Iterator[str]:
    for output in report.outputs:
        name = f"output {quoted(output.name)}"
        if min_snr is not None:
            if output.snr is None or output.non_finite or output.records < report.records:
                yield f"{name} has values that could not be compared"
            elif output.snr < min_snr:
                yield f"{name} has {output.snr:.2f} dB, below --min-snr {min_snr:g}"
        if max_drop is not None and output.first_accuracy is not None and output.second_accuracy is not None:
            drop = round(100 * (output.first_accuracy - output.second_accuracy), 9)
            if drop > max_drop:
                yield f"{name} loses {drop:.2f} points of accuracy, above --max-accuracy-drop {max_drop:g}"
