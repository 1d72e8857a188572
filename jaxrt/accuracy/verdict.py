"""Say whether an integer model's outputs are good, usable or collapsed."""

from dataclasses import dataclass

from ..analysis.metrics import OutputMetrics, relative_error, snr
from ..errors import quoted
from ..graph import Graph, Subgraph, Tensor
from ..graph.kinds import REARRANGING

_PROBABILITIES = ("SOFTMAX", "LOG_SOFTMAX", "ARG_MAX")
_GOOD_DECIBELS, _GOOD_AGREEMENT, _GOOD_PROBABILITY_DECIBELS = 35, 0.95, 20
_LEAST_COSINE = 0.8
# Logits that share an offset keep a high cosine when their order is lost. So do near ties, which do no harm.
_LEAST_AGREEMENT, _TIED_COSINE, _FEWEST_RECORDS = 0.25, 0.995, 8


@dataclass(frozen=True)
class Score:
    """One output. `agreement` is None unless it looks like a classifier's."""

    name: str
    cosine: float | None
    decibels: float | None
    agreement: float | None
    is_probability: bool
    records: int

    @property
    def is_good(self) -> bool:
        if self.is_probability and self.agreement is not None and self.agreement < _GOOD_AGREEMENT:
            return False
        least = _GOOD_PROBABILITY_DECIBELS if self.is_probability else _GOOD_DECIBELS
        return self.decibels is None or self.decibels >= least

    @property
    def has_collapsed(self) -> bool:
        cosine = 1 if self.cosine is None else self.cosine
        has_classes = self.agreement is not None and self.records >= _FEWEST_RECORDS
        agreement = self.agreement if has_classes and self.agreement is not None else 1
        return cosine < _LEAST_COSINE or (agreement < _LEAST_AGREEMENT and cosine < _TIED_COSINE)

    def __str__(self) -> str:
        figures = [] if self.cosine is None else [f"cosine {self.cosine:.5f}"]
        figures += [] if self.agreement is None else [f"top-1 agreement {self.agreement:.1%}"]
        return f"output {quoted(self.name)}: {', '.join(figures) or 'nothing to compare'}"


@dataclass(frozen=True)
class Verdict:
    scores: tuple[Score, ...]
    error: float  # over all outputs, relative to their size

    @classmethod
    def of(cls, graph: Graph, entry: int, outputs: list[OutputMetrics]) -> "Verdict":
        """`graph` is the float model."""
        subgraph = graph.subgraphs[entry]
        scores = (_score(subgraph, *pair) for pair in zip(subgraph.output_tensors, outputs, strict=True))
        return cls(tuple(scores), relative_error(outputs))

    @property
    def is_good(self) -> bool:
        return all(score.is_good for score in self.scores)


def _score(subgraph: Subgraph, tensor: Tensor, metrics: OutputMetrics) -> Score:
    kind, summary = _last_computation(subgraph, tensor), metrics.summary()
    is_vector = sum(size > 1 for size in tensor.shape) <= 1
    has_classes = is_vector and kind in (*_PROBABILITIES, "FULLY_CONNECTED", "CONV_2D")
    cosine = summary.cosine or (0.0 if metrics.sums.signal else None)
    return Score(
        tensor.name,
        cosine if tensor.dtype.kind not in "iub" or tensor.is_quantized else None,
        snr(metrics.sums) if kind != "ARG_MAX" else None,
        summary.top1_agreement if has_classes else None,
        is_vector and kind in _PROBABILITIES,
        metrics.records,
    )


def _last_computation(subgraph: Subgraph, tensor: Tensor) -> str:
    while tensor.defined_by is not None:
        op = subgraph.operators[tensor.defined_by]
        if op.kind not in (*REARRANGING, "QUANTIZE", "DEQUANTIZE"):
            return op.kind
        tensor = subgraph.tensors[op.inputs[0]]
    return ""
