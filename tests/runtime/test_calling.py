"""A large model's plain call takes the program for inference, and behaves as the general one does."""

import jax
import numpy as np
import pytest
from agreement import assert_same
from backends.spying import kernels_traced
from builder import Builder, litert

from jaxrt.backends.cpu import winograd
from jaxrt.pipelines.records import open_records
from jaxrt.runtime import calling
from jaxrt.runtime.model import executable_of
from jaxrt.runtime.runner import RunOptions, output_runner

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these programs are a CPU's")


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(calling, "_MANY_PRODUCTS", 0)
    monkeypatch.setattr(winograd, "_GUARDED_PRODUCTS", 0)


def convolution(side):
    rng, b = np.random.default_rng(0), Builder()
    filters = b.constant(rng.normal(size=(32, side, side, 32)).astype(np.float32) / 17, name="filters")
    inputs = [b.input((1, 8, 8, 32)), filters, np.zeros(32, np.float32)]
    y = b.op("CONV_2D", inputs, "Conv2DOptions", stride_h=1, stride_w=1)
    return b.model(y), b.graph(y), rng.normal(size=(1, 8, 8, 32)).astype(np.float32)


def test_unusual_values_come_out_as_from_the_direct_sum(monkeypatch):
    traced, (model, graph, image) = kernels_traced(monkeypatch), convolution(3)
    records = np.repeat(image, 4, axis=0)
    records[1:, 4, 4, 0] = np.nan, np.inf, 3e38  # the last overflows in Winograd's sums alone
    expected = np.stack([litert(graph, record[None])[0] for record in records])
    runner = output_runner(model, RunOptions(batch_size=4))
    ((_, (batched,)),) = runner.stream(open_records(records, model).batches(runner.batch_size))
    for found in batched, np.stack([model(record[None])[0] for record in records]):
        assert np.isnan(found).sum(axis=(1, 2, 3, 4)).tolist() == [0, 9 * 32, 0, 0]
        assert np.isinf(found).sum(axis=(1, 2, 3, 4)).tolist() == [0, 0, 9 * 32, 0]
        ordinary = abs(expected) < 100
        assert_same(found[ordinary], expected[ordinary], 1e-4)
    for mark in -9999, 1e9:  # its rounding error must not reach the cells that do not see it
        image[0, 4, 4] = mark
        assert_same(model(image)[0][0, 6:], litert(graph, image)[0][0, 6:], 1e-4)
    assert traced == ["guarded_winograd"] * 2


def test_filters_are_laid_out_once_for_each_set_of_weights(monkeypatch):
    traced, (model, graph, image) = kernels_traced(monkeypatch), convolution(1)
    (expected,), prepared = litert(graph, image), executable_of(model).optimized._prepared
    for factor in 2, 3:
        scaled = model.with_params({"filters": factor * model.params["filters"]})
        for each, scale in (model, 1), (scaled, factor), (model, 1):
            assert_same(each(image)[0], scale * expected, 1e-4)
        assert len(prepared) == 2
        del scaled
    assert traced == ["pointwise"] and len(prepared) == 1


def test_transforms_take_the_general_program(monkeypatch):
    traced, (model, graph, image) = kernels_traced(monkeypatch), convolution(1)
    assert_same(jax.jit(lambda: model(image)[0])(), litert(graph, image)[0], 1e-4)
    slopes = jax.grad(lambda x: model(x)[0].sum())(image)
    assert_same(slopes[0, 0, 0], np.asarray(model.params["filters"]).sum(axis=(0, 1, 2)), 1e-4)
    assert set(traced) == {"pointwise_as_stored"}
