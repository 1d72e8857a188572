"""Outputs and ranges under given runner settings. Unlike `builder`, this needs no LiteRT."""

import numpy as np

import jaxrt
from jaxrt.pipelines.records import open_records
from jaxrt.runtime.runner import output_runner

TOLERANCE = 2e-4


def outputs_of(model, data, settings, options=None):
    """Each output, stacked over the records."""
    runner = output_runner(model, settings)
    batches = open_records(data, model, options).batches(runner.batch_size)
    pieces = [outputs for _, outputs in runner.stream(batches)]
    return [np.concatenate(column) for column in zip(*pieces, strict=True)]


def ranges_of(model, data, settings, options=None):
    keywords = {name: value for name, value in vars(settings).items() if name != "total_records"}
    return jaxrt.calibrate(model, data, data_options=options, **keywords)


def bounds(ranges):
    """[records, tensors, 2]"""
    return np.stack([ranges.minima, ranges.maxima], axis=-1)


def assert_close(found, expected, label="", tolerance=TOLERANCE):
    """Integers exactly; floats within `tolerance` of the largest magnitude expected, or of 1."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), label
    assert np.isfinite(expected).all(), label
    slack = tolerance * np.abs(expected).max(initial=1) if expected.dtype.kind == "f" else 0
    np.testing.assert_allclose(found, expected, rtol=0, atol=slack, err_msg=label)
