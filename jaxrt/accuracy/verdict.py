"""Say whether an integer model's outputs are good, usable or collapsed."""

from dataclasses import dataclass

from ..analysis.metrics import OutputMetrics, relative_error, snr
from ..errors import quoted
from ..graph import Graph, Subgraph, Tensor
from ..graph.kinds import REARRANGING

_PROBABILITIES, _CHOICES = ("SOFTMAX", "LOG_SOFTMAX"), ("ARG_MAX", "ARG_MIN")
_PROBABILITY_STEP = 1 / 256
_GOOD_DECIBELS, _GOOD_AGREEMENT, _GOOD_PROBABILITY_DECIBELS = 35, 0.95, 20
_GOOD_SHARE = 0.99  # of equal whole numbers, which have no decibels to vouch for them
_LEAST_COSINE = 0.8
# Logits that share an offset keep a high cosine when their order is lost. So do near ties, which do no harm.
_LEAST_AGREEMENT, _TIED_COSINE, _FEWEST_RECORDS = 0.25, 0.995, 8
_MOST_DIVERGENCE = 2  # nats for each token: about seven times the perplexity


@dataclass(frozen=True)
class Score:
    """One output of real numbers. `agreement` is None unless it looks like a classifier's."""

    name: str
    cosine: float | None
    decibels: float | None
    agreement: float | None
    is_probability: bool
    is_faint: bool  # a few values, or scores that are all but zero: their cosine proves nothing
    records: int
    tokens: tuple[float, float] | None = None  # of a language model: the KL divergence, and the agreement

    @property
    def is_good(self) -> bool:
        if self.is_probability and self.agreement is not None and self.agreement < _GOOD_AGREEMENT:
            return False
        least = _GOOD_PROBABILITY_DECIBELS if self.is_probability else _GOOD_DECIBELS
        return self.decibels is None or self.decibels >= least

    @property
    def has_collapsed(self) -> bool:
        if self.tokens and self.tokens[0] > _MOST_DIVERGENCE:
            return True
        cosine = 1 if self.cosine is None or self.is_faint else self.cosine
        agreement = self.agreement if self.agreement is not None and self.records >= _FEWEST_RECORDS else 1
        return cosine < _LEAST_COSINE or (agreement < _LEAST_AGREEMENT and cosine < _TIED_COSINE)

    def __str__(self) -> str:
        figures = [] if self.cosine is None else [f"cosine {self.cosine:.5f}"]
        figures += [] if self.agreement is None else [f"top-1 agreement {self.agreement:.1%}"]
        if self.tokens:
            figures += [f"KL divergence {self.tokens[0]:.4f}", f"next-token agreement {self.tokens[1]:.1%}"]
        return f"output {quoted(self.name)}: {', '.join(figures) or 'nothing to compare'}"


@dataclass(frozen=True)
class WholeScore:
    """One output of whole numbers or booleans. `equal` is the share of its `values` that are right."""

    name: str
    equal: float
    values: int
    is_class: bool  # other numbers, such as the indices of sorted scores, may differ and do no harm

    @property
    def is_good(self) -> bool:
        return self.equal >= _GOOD_SHARE

    @property
    def has_collapsed(self) -> bool:
        return self.is_class and self.values >= _FEWEST_RECORDS and self.equal < _LEAST_AGREEMENT

    def __str__(self) -> str:
        return f"output {quoted(self.name)}: {'top-1 ' * self.is_class}agreement {self.equal:.1%}"


@dataclass(frozen=True)
class Verdict:
    scores: tuple[Score | WholeScore, ...]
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


def _score(subgraph: Subgraph, tensor: Tensor, metrics: OutputMetrics) -> Score | WholeScore:
    kind, summary, values = _last_computation(subgraph, tensor), metrics.summary(), int(metrics.sums.values)
    if values and (unequal := metrics.mean("unequal")) is not None:
        return WholeScore(tensor.name, 1 - unequal * metrics.records / values, values, kind in _CHOICES)
    is_vector = sum(size > 1 for size in tensor.shape) <= 1
    has_classes = is_vector and kind in (*_PROBABILITIES, "FULLY_CONNECTED", "CONV_2D")
    # This ratio is the size of a typical error, however few of the values have one.
    is_within_a_step = kind == "LOGISTIC" and (summary.mse or 0) <= _PROBABILITY_STEP * (summary.mae or 0)
    divergence = metrics.mean("kl_divergence")
    return Score(
        tensor.name,
        summary.cosine or (0.0 if metrics.sums.signal else None),
        snr(metrics.sums),
        summary.top1_agreement if has_classes else None,
        is_vector and kind in _PROBABILITIES,
        is_within_a_step or values < _FEWEST_RECORDS,
        metrics.records,
        None if divergence is None else (divergence, metrics.mean("next_token_agreement") or 0.0),
    )


def _last_computation(subgraph: Subgraph, tensor: Tensor) -> str:
    while tensor.defined_by is not None:
        op = subgraph.operators[tensor.defined_by]
        if op.kind not in (*REARRANGING, "QUANTIZE", "DEQUANTIZE", "CAST"):
            return op.kind
        tensor = subgraph.tensors[op.inputs[0]]
    return ""
