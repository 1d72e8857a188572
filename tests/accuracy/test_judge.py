"""The judge's metrics, against their formulas."""

import numpy as np
import pytest
from accuracy.tuned_nets import Net, correlated, dense, error, real_outputs
from quantization.nets import PLAIN, ints

import jaxrt
from jaxrt.accuracy.judge import Judge
from jaxrt.accuracy.mixed.budget import Score
from jaxrt.analysis.metrics import relative_error
from jaxrt.graph.batch import Batch
from jaxrt.runtime.runner import RunOptions

approx = pytest.approx


def judge_of(model, records, **options):
    return Judge(model, [Batch(0, len(records), (np.float32(records)[:, None],))], RunOptions(**options))


@pytest.mark.parametrize("ends", ["uint8", "float32"])
def test_an_integer_model_gets_the_metrics_of_its_real_outputs(ends, monkeypatch):
    monkeypatch.setattr("jaxrt.accuracy.judge._VALUES_AT_ONCE", 18)  # three records, of a batch of four
    model, records = dense(), correlated(10, 12)
    quantized = jaxrt.quantize(model, records, max_percentile=30, input_type=ends, output_type=ends, **PLAIN)
    judge = judge_of(model, records, batch_size=4)
    (found,), (first_six,) = judge.measure(quantized), judge.measure(quantized, limit=6)
    a, b = (real_outputs(side, records).astype(float) for side in (model, quantized))
    lengths, tops = np.linalg.norm([a, b], axis=2), np.argsort([-a, -b], kind="stable")[..., :5]
    summary = found.summary()
    assert summary.cosine == approx(np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b))
    assert found.mean("record_cosine") == approx(((a * b).sum(1) / lengths.prod(0)).mean())
    assert summary.snr == approx(10 * np.log10(np.square(a).sum() / np.square(a - b).sum()), abs=1e-3)
    assert (summary.mae, first_six.mean("mae")) == approx((abs(a - b).mean(), abs(a - b)[:6].mean()), 1e-4)
    assert summary.top1_agreement == approx((tops[0, :, 0] == tops[1, :, 0]).mean())
    assert summary.top5_agreement == approx(
        np.mean([len({*x} & {*y}) / 5 for x, y in zip(*tops, strict=True)])
    )
    assert relative_error([found]) == approx(error(quantized, model, records), rel=1e-4)


def scaling(factors):
    """The scaled values, the position of the largest, and those above 2."""
    net = Net()
    y = net.then("MUL", "y", [net.input((1, 3)), np.float32(factors)], (1, 3), "MulOptions")
    best = net.op("ARG_MAX", [y, ints(1)], "ArgMaxOptions", out=net.tensor((1,), np.int64))
    large = net.op("GREATER", [y, np.float32([2])], out=net.tensor((1, 3), bool))
    where = net.op("WHERE", [large], out=net.tensor((-1, 2), np.int64))
    return net.model(y, best, net.then("GATHER_ND", "picked", [y, where], (-1,)))


def test_class_numbers_other_shapes_and_nan():
    judge = judge_of(scaling([1, 1, 1]), [[3, 0, 0], [0, 2, 4]])
    _, best, picked = judge.measure(scaling([1, 3, 1]))  # the second record becomes 0, 6, 4
    assert (best.mean("top1_agreement"), relative_error([best])) == approx((0.5, 0.5**0.5))
    assert relative_error([picked]) == approx((16 / 25) ** 0.5) and Score.of([picked]) == (0, np.inf)
    y, *_ = judge.measure(scaling([1, np.nan, 1]))
    assert relative_error([y]) == np.inf and Score.of([y]) == (-1, np.inf)
