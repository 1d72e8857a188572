"""Measure two models against each other in one compiled call, and make a report of the results."""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from ..errors import quoted
from ..runtime.executable import Executable
from ..runtime.frame import Result
from . import scales as grids
from .joint import join
from .layer_measures import LayerMeasures, LayerMetrics, measure_layers
from .matching import Matching, match
from .metrics import Errors, as_real, errors_of
from .report.records import Layer, Output, Report, own_snr
from .structure import depths
from .token_measures import TokenMeasures, holds_logits, measure_tokens


class Comparison:
    """What follows from the two graphs alone. `joint.graph` runs both, and `measure` reduces its result."""

    def __init__(self, first: Executable, second: Executable, with_layers: bool) -> None:
        self._first, self._second = first.subgraph, second.subgraph
        self.matching = match(self._first, self._second, with_layers=with_layers)
        self.joint = join(first.graph, first.entry, second.graph, second.entry, self.matching)
        self.spans = tuple(grids.covered(theirs) for _, theirs in self.matching.real_layers)

    def measure(
        self, result: Result
    ) -> tuple[list[Errors | None], dict[int, TokenMeasures], LayerMeasures | None]:
        """What leaves the device for one record. An output whose two shapes differ gives None."""
        values, tensors = result.outputs, self.joint.graph.subgraphs[0].output_tensors
        outputs: list[Errors | None] = []
        tokens = {}
        for number, probe in enumerate(self.joint.outputs):
            a, b = (
                jnp.squeeze(as_real(jnp.asarray(values[i]), tensors[i])) for i in (probe.first, probe.second)
            )
            is_alike = a.shape == b.shape
            outputs.append(errors_of(a.ravel(), b.ravel(), is_vector=a.ndim == 1) if is_alike else None)
            if is_alike and a.size > 1 and holds_logits(self.matching.outputs[number][0], self._first):
                tokens[number] = measure_tokens(a, b)
        inputs = [values[i] for i in self.joint.inputs]
        return outputs, tokens, measure_layers(values, tensors, self.joint.layers, self.spans, inputs)

    def report(
        self, names: Sequence[str], count: int, outputs: list[Output], metrics: LayerMetrics
    ) -> Report:
        layers, depth_of = [], depths(self._first)
        for number, ((ours, theirs), span) in enumerate(
            zip(self.matching.real_layers, self.spans, strict=True)
        ):
            position = theirs[0].defined_by
            layer = metrics.summary(
                number,
                name=ours[0].name,
                operator="input" if position is None else self._second.operators[position].label,
                position=position,
                depth=depth_of[ours[0].index],
                type=str(grids.stored_as(theirs).type),
                range=span and span[:2],
            )
            layers.append(layer)
        warnings = *grids.bias_faults(self._second), *_warnings(self.matching, count, outputs, layers)
        ranked = tuple(sorted(layers, key=_rank))
        return Report(names[0], names[1], count, tuple(outputs), ranked, *self.matching.unmatched, warnings)


def _rank(layer: Layer) -> tuple[float, int]:
    snr = own_snr(layer)
    return np.inf if snr is None else snr, layer.depth


def _warnings(matching: Matching, count: int, outputs: list[Output], layers: list[Layer]) -> Iterator[str]:
    for output, (a, b) in zip(outputs, matching.outputs, strict=True):
        if output.records < count:
            yield (
                f"outputs {a.describe()} and {b.describe()} differ in shape for {count - output.records} of "
                f"{count} records, which their figures leave out"
            )
        elif output.snr is None:
            yield f"output {quoted(output.name)} of the first model has no finite value to compare with"
    everything: list[Layer | Output] = [*layers, *outputs]
    if broken := next((item for item in everything if item.non_finite), None):
        yield (
            "the second model has NaN, infinite or huge values where the first has none, first in "
            f"{quoted(broken.name)}. They count as zero in the figures."
        )
    if matching.unmatched[0] and len(layers) <= len(matching.inputs) + len(matching.outputs):
        yield "no inner layer has the same name and shape in both models, so only their ends are compared"
