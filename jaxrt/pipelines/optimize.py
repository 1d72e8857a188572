"""Simplify a float model, and check the result against the original."""

import sys
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np

from ..circle import write_graph
from ..data.options import DataOptions
from ..errors import DataError, UnsupportedError
from ..graph import Graph
from ..io.files import PathLike, check_output
from ..optimizer.checking import Record, largest_difference, seeded_records
from ..optimizer.passes import optimize_graph
from ..runtime.model import AnyModel, Model, as_model, executable_of
from .graphs import graph_of
from .records import open_records

_CHECKED_RECORDS = 8  # unless the options set a limit


@dataclass(frozen=True)
class Summary:
    """What was done. `differences` has the largest one on each record that was checked."""

    before: Graph
    after: Graph
    fired: Counter[str]
    differences: list[float]

    def __str__(self) -> str:
        old, new = (sum(len(s.operators) for s in graph.subgraphs) for graph in (self.before, self.after))
        if not self.fired:
            return f"nothing to simplify in {old} operators"
        lines = [f"{old} operators became {new}", *(f"{n:6} {name}" for name, n in self.fired.most_common())]
        if not self.differences:
            return "\n".join([*lines, "not checked against the original"])
        found = f"they differ by at most {max(self.differences):.1g} of an output's size"
        return "\n".join(
            [*lines, f"checked against the original on {len(self.differences)} records: {found}"]
        )


def optimize(
    model: AnyModel,
    data: Any = None,
    *,
    target: str = "circle",
    only: Collection[str] | None = None,
    also: Collection[str] = (),
    skip: Collection[str] = (),
    nhwc_inputs: bool = False,
    nhwc_outputs: bool = False,
    check: bool = True,
    data_options: DataOptions | None = None,
    quiet: bool = False,
) -> Model:
    """A model that computes the same function with fewer and better operators.

    `target` is "circle" or "tflite", and says which operators exist. `only`, `also` and `skip` name rules or
    their families. With `nhwc_inputs` or `nhwc_outputs`, those of rank 4 get their second axis last.

    Both models run on the first 8 records of `data`, or on seeded inputs, and a difference is an error.
    Unless `quiet`, what was done is printed to stderr.
    """
    model = as_model(model)
    entry = executable_of(model).entry
    summary = _optimized(
        model.graph,
        entry,
        data,
        data_options,
        check,
        target=target,
        only=only,
        also=also,
        skip=skip,
        nhwc_inputs=nhwc_inputs,
        nhwc_outputs=nhwc_outputs,
    )
    if not quiet:
        print(summary, file=sys.stderr)
    return Model(summary.after, subgraph=entry) if summary.fired else model


def optimize_file(
    model: PathLike,
    output: PathLike,
    data: PathLike | None,
    data_options: DataOptions,
    check: bool,
    **rules: Any,
) -> Summary:
    check_output(output, [model, data])
    target = "tflite" if PurePath(output).suffix.lower() == ".tflite" else "circle"
    summary = _optimized(graph_of(model), 0, data, data_options, check, target=target, **rules)
    write_graph(summary.after, output)
    return summary


def _optimized(
    graph: Graph, entry: int, data: Any, options: DataOptions | None, check: bool, **rules: Any
) -> Summary:
    """The data is for subgraph `entry`. Any other that a signature names gets seeded inputs."""
    if data is not None and not check:
        raise DataError("the data serves only the check, which is turned off; leave out one of the two")
    # Before any rule runs: this refuses a damaged or unknown operator by name.
    originals = {
        s: Model(graph, subgraph=s) for s in (entry, *(s.subgraph for s in graph.signatures)) if check
    }
    result, fired = optimize_graph(graph, **rules)
    differences = []
    for index, original in originals.items() if fired else ():
        optimized = Model(result, subgraph=index)
        nhwc_inputs, nhwc_outputs = (index == 0 and rules[name] for name in ("nhwc_inputs", "nhwc_outputs"))
        records = _records(original, data if index == entry else None, options or DataOptions())
        for number, record in enumerate(records):
            found = optimized(*(_channels_last(record) if nhwc_inputs else record))
            expected = _channels_last(original(*record)) if nhwc_outputs else original(*record)
            outputs = zip(original.outputs, found, expected, strict=True)
            differences.append(max((largest_difference(*each, number) for each in outputs), default=0))
    return Summary(graph, result, fired, differences)


def _records(model: Model, data: Any, options: DataOptions) -> Iterable[Record]:
    if data is not None:
        return islice(open_records(data, model, options), options.limit or _CHECKED_RECORDS)
    if records := seeded_records(model, options.seed):
        return records
    raise UnsupportedError(
        "the model accepts none of the seeded inputs, so the result cannot be checked. "
        "Give it records with --data, or do without the check with --no-check."
    )


def _channels_last(arrays: Iterable[Any]) -> list[Any]:
    return [np.moveaxis(np.asarray(array), 1, 3) if array.ndim == 4 else array for array in arrays]
