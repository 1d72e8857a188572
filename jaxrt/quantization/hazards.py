"""Warnings about what ruins a model without any error. Each kind is reported once, worst cases first."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ..errors import quoted, warn
from ..graph import Graph, TensorType
from ..graph.edit.draft import Draft, Op, Range, Value, floats
from ..ranges.ranges import Ranges
from ..ranges.table import columns_of
from .rules import ONE
from .scales import activation_table
from .weights import float_constants

_SHOWN = 3
_FEWEST_STEPS = 16  # four bits
_FEWEST_FACTOR_STEPS = 2
_FEW = 0.05  # of the runs
_FEWEST_RUNS = 5
_STRETCH = 4  # two bits


def _listed(items: Sequence[str]) -> str:
    more = f"; and {len(items) - _SHOWN} more" if len(items) > _SHOWN else ""
    return "; ".join(items[:_SHOWN]) + more


def _interval(bounds: Range) -> str:
    return f"{bounds[0]:.4g}..{bounds[1]:.4g}"


class Hazards:
    def __init__(self) -> None:
        self._own_ranges: dict[Op, list[tuple[str, Range]]] = {}
        self._crushed: list[tuple[float, str]] = []
        self._factors: list[str] = []
        self._saturated: list[str] = []
        self._constant: list[str] = []
        self._unrecorded: dict[str, None] = {}
        self._float: Counter[str] = Counter()

    def inspect_ranges(self, draft: Draft) -> None:
        """Call it while each tensor still has its own range."""
        varying = set(draft.inputs)
        for op in draft.operators():
            if op.kind not in ("SHAPE", "ZEROS_LIKE") and varying.intersection(op.sources):
                varying.update(op.outputs)
            if op.kind in ("CONCATENATION", "PACK"):
                self._own_ranges[op] = [(v.name, v.range) for v in op.sources if v.range]
        for value in floats(draft.activations()):
            if value in varying and value.uses and value.range and value.range[0] == value.range[1]:
                self._constant.append(f"{quoted(value.name)} is always {value.range[0] + 0:.4g}")

    def inspect_join(self, op: Op) -> None:
        output = op.outputs[0]
        for name, (low, high) in self._own_ranges.get(op, ()):
            steps = (max(high, 0) - min(low, 0)) / output.table.scale[0]
            if low < high and steps < _FEWEST_STEPS and output.range:
                self._crushed.append(
                    (
                        steps,
                        f"{quoted(name)} ({_interval((low, high))}) gets {steps:.1f} steps in "
                        f"{quoted(output.name)} ({_interval(output.range)})",
                    )
                )

    def inspect_factors(self, op: Op, type: TensorType) -> None:
        """An unfolded batch norm multiplies a dead channel by hundreds, and all channels share a scale."""
        for _, constant in float_constants(op) if op.kind in ("MUL", "DIV") else ():
            values = constant.tensor.data
            if values.size in values.shape and values.any() and np.isfinite(values).all():
                bounds, typical = (
                    (float(values.min()), float(values.max())),
                    np.median(abs(values[values != 0])),
                )
                if typical < _FEWEST_FACTOR_STEPS * activation_table(bounds, type).scale[0]:
                    self._factors.append(
                        f"{quoted(op.outputs[0].name)} has factors near {typical:.2g} in {_interval(bounds)}"
                    )

    def saturated(self, bias: Value | None) -> None:
        if bias:
            self._saturated.append(quoted(bias.name))

    def unrecorded(self, value: Value) -> None:
        self._unrecorded[quoted(value.name)] = None

    def left_float(self, op: Op) -> None:
        self._float[op.operator.label] += 1

    def report(self) -> None:
        if self._saturated:
            warn(
                f"a bias overflows its integer type and was saturated: {_listed(self._saturated)}. Its "
                "layer's input or weights are tiny beside it. Make the layer int16 or float32."
            )
        if self._crushed:
            worst = _listed([text for _, text in sorted(self._crushed)])
            warn(
                f"a concatenation's shared scale crushes an input: {worst}. "
                "Bring the inputs to like ranges, keep them as separate outputs, or use int16."
            )
        if self._factors:
            warn(
                f"a few large factors round most others away: {_listed(self._factors)}. "
                "Fold batch norms into their convolutions before quantizing, or use int16."
            )
        if self._constant:
            warn(
                f"a tensor is dead or constant in the calibration data: {_listed(self._constant)}. "
                "Other values will be clipped. Check that the data is varied and preprocessed as in training."
            )
        if self._unrecorded:
            warn(
                f"a tensor has no recorded range, so the operators on it stay float: "
                f"{_listed(list(self._unrecorded))}. Calibrate with data that reaches it."
            )
        if self._float:
            counts = ", ".join(f"{kind} ({n} times)" if n > 1 else kind for kind, n in self._float.items())
            warn(f"these operators cannot be integer in this model, and read and write float32: {counts}")


def warn_of_outliers(recorded: Graph, ranges: Ranges) -> None:
    """Where the range chosen for a tensor is several times what all but a few records need."""
    position = {
        (c.subgraph, c.kind, c.index, c.output): i for i, c in enumerate(ranges.columns) if not c.model
    }
    found: list[tuple[int, int, str]] = []
    for (s, index), c in columns_of(recorded).items():
        subgraph = recorded.subgraphs[s]
        chosen = Value(subgraph.tensors[index]).range
        column = position.get((s, c.kind, c.index, c.output))
        if (
            chosen is None
            or column is None
            or (c.kind == "op" and subgraph.operators[c.index].kind in ONE.fixed)
        ):
            continue
        runs = np.flatnonzero(~np.isnan(ranges.maxima[:, column]))
        if len(runs) < _FEWEST_RUNS:
            continue
        lows, highs = ranges.minima[runs, column].astype(float), ranges.maxima[runs, column].astype(float)
        few = max(1, int(_FEW * len(runs)))
        usual = min(np.sort(lows)[few], 0), max(np.sort(highs)[-1 - few], 0)
        stretch = (max(chosen[1], 0) - min(chosen[0], 0)) / ((usual[1] - usual[0]) or np.inf)
        if stretch > _STRETCH:
            worst = ranges.records[runs[np.argmax(np.maximum(highs - usual[1], usual[0] - lows))]]
            name = quoted(subgraph.tensors[index].name)
            text = f"{name} spans {_interval(chosen)} for record {worst}, but mostly {_interval(usual)}"
            found.append((-round(stretch), len(found), text))
    if found:
        warn(
            f"a few records set a range: {_listed([text for *_, text in sorted(found)])}. "
            "Check those records, or move the percentiles inward."
        )
