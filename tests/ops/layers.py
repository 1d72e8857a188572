"""A model of independent layers with random shapes, options and weights."""

from dataclasses import replace
from functools import cached_property

import jax
import numpy as np
from agreement import SWEEP, assert_agrees, assert_same, with_rng
from builder import Builder, litert
from flatbuffers import flexbuffers

import jaxrt
from jaxrt.graph import Graph

ACTIVATIONS = ("NONE", "RELU", "RELU_N1_TO_1", "RELU6")
PADDINGS = ("SAME", "VALID")
TOLERANCE = 5e-5  # float32 sums of up to a hundred products, in another order


def random_layers(test):
    """A seeded property test that takes an empty `Layers`."""

    def run(rng):
        test(Layers(rng))

    return with_rng(1)(run)


class Layers:
    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.builder, self.values, self.outputs = Builder(), [], []

    def size(self, low=1, high=4):
        return int(self.rng.integers(low, high + 1))

    def sizes(self, count, low=1, high=4):
        return [self.size(low, high) for _ in range(count)]

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def flip(self):
        return self.pick(False, True)

    def normal(self, *shape, scale=1.0):
        return np.asarray(self.rng.normal(0, scale, shape), np.float32)

    def feed(self, value):
        """A model input that is given this value."""
        self.values.append(np.asarray(value))
        return self.builder.input(np.shape(value), self.values[-1].dtype)

    def input(self, *shape):
        return self.feed(self.normal(*shape))

    def state(self, *shape):
        return self.builder.tensor(shape, is_variable=True)

    def add(self, kind, inputs, table=None, *, types=(np.float32,), **options):
        """One operator, whose outputs have these `types` and are outputs of the model."""
        if kind.startswith("CUSTOM:") and "custom_options" not in options:
            options = {"custom_options": bytes(flexbuffers.Dumps(options))}
        outputs = [self.builder.tensor((), dtype) for dtype in types]
        self.outputs += self.builder.op(kind, inputs, table, out=outputs, **options)

    @cached_property
    def model(self):
        """Made once the last operator has been added, and kept for its compiled code."""
        return self.builder.model(*self.outputs)

    def graph(self):
        return self.builder.graph(*self.outputs)

    def run(self):
        return self.model(*self.values)

    def litert(self):
        return litert(self.graph(), *self.values)

    def check(self, expected=None, *, loops=False):
        """The outputs are LiteRT's, or else those `expected`.

        Compiles are dear. Outside a sweep, only the last operator also runs in a batch, for its gradients
        and (unless it `loops`) eagerly.
        """
        graph = self.graph()
        if expected is None:
            records = [self.values, [np.flip(value).copy() for value in self.values]]
            wanted = [litert(graph, *record) for record in records]
        else:
            types = [self.builder.tensors[index].dtype for index in self.outputs]
            records = [self.values] * 2
            wanted = [[np.asarray(v, dtype) for v, dtype in zip(expected, types, strict=True)]] * 2
        if SWEEP == 1:
            for found, value, index in zip(self.run(), wanted[0], self.outputs, strict=True):
                assert_same(found, value, TOLERANCE, str(graph.operators[graph.tensors[index].defined_by]))
            last = graph.operators[-1]
            graph = Graph((replace(graph.subgraphs[0], operators=(last,), outputs=last.outputs),))
        answers = (outputs[-len(graph.subgraphs[0].outputs) :] for outputs in wanted)
        eager = SWEEP > 1 or not loops
        assert_agrees(graph, records, lambda *_: next(answers), tolerance=TOLERANCE, eager=eager)
        assert_finite_gradients(jaxrt.Model(graph), self.values)


def assert_finite_gradients(model, inputs):
    def total(model, inputs):
        return sum((y.sum() for y in model(*inputs) if y.dtype == np.float32), 0.0)

    for gradient in jax.tree.leaves(jax.jit(jax.grad(total, (0, 1)))(model, inputs)):
        assert np.isfinite(gradient).all()
