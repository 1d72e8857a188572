"""Made-up results with awkward names, for tests of the tables and the plots."""

import numpy as np
from builder import Builder

from jaxrt.analysis.report.records import Bars, Layer, Output, Report

# Each with how it must read.
NAMES = {
    '<script>alert("x")</script>&amp;': '<script>alert("x")</script>&amp;',
    r"$\nonsense{$ \(y\) \$": r"$\nonsense{$ \(y\) \$",
    "_hidden": "_hidden",
    "a\nb\x1b\u202e": r"a\nb\x1b\u202e",
}


def chain(names, kind="RELU"):
    b = Builder()
    x = b.input((1, 4), name=names[0])
    for name in names[1:]:
        x = b.op(kind, [x], out=b.tensor((1, 4), name=name))
    return b.graph(x)


def looping():
    """A loop that doubles its input while the sum is below 9."""
    cond, body, main = Builder(), Builder(), Builder()
    total = cond.op("SUM", [cond.input((4,), name="seen"), np.int32([0])], "ReducerOptions")
    going = cond.op("LESS", [total, np.float32(9)], out=cond.tensor((), bool, "going"))
    value = body.input((4,), name="value")
    doubled = body.op("ADD", [value, value], "AddOptions", out=body.tensor((4,), name="doubled"))
    result = main.tensor((4,), name="result")
    x = main.input((4,), name="x")
    main.op("WHILE", [x], "WhileOptions", out=result, cond_subgraph_index=1, body_subgraph_index=2)
    return main.graph(result, others=(cond.subgraph(going), body.subgraph(doubled)))


def report_of(alone, warnings=()):
    """`alone` is {name: dB} along a chain. The accumulated ratio starts at 50 and loses 0.1 at each layer."""
    bars = Bars(0, 4, (50, 9, 0, 1))
    layers = [
        Layer(name, "RELU", i - 1 if i else None, i, "uint8", snr, 50 - i / 10, 0.9, 0.25, (0, 2), 0, 9, bars)
        for i, (name, snr) in enumerate(alone.items())
    ]
    layers.sort(key=lambda layer: layer.snr if layer.snr_alone is None else layer.snr_alone)
    output = Output(list(alone)[-1], 0.25, 1e-7, 0, 200, 1, 1, None, None, None, 0, 9)
    return Report("a.circle", "b.circle", 9, (output,), tuple(layers), (), (), tuple(warnings))
