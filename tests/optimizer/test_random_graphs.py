"""Seeded random graphs keep their values, names, shapes and ranges. JAXRT_SWEEP=50 tries 50 times as many."""

import math

import numpy as np
import pytest
from agreement import SWEEP
from optimized import NCHW, NHWC, Net, finished, optimized


class RandomNet(Net):
    """Each step reads a recent tensor. `shapes` has -1 for a batch that varies."""

    def grow(self, steps):
        batch = self.pick([1, 1, 2, -1])
        first = (batch, *self.rng.choice([1, 2, 4, 4, 6], self.pick([2, 3, 3, 3])).tolist())
        self.shapes = {self.input(first): first}
        moves = [getattr(self, name) for name in dir(RandomNet) if name.startswith("add_")]
        moves += [self.add_transpose, self.add_layer, self.add_layer, self.add_constant, self.add_binary]
        while len(self.shapes) < steps:
            x = self.pick(list(self.shapes)[-self.pick([1, 1, 1, 4]) :])
            if math.prod(map(abs, self.shapes[x])) < 2000 and (made := self.pick(moves)(x, self.shapes[x])):
                self.shapes[made[0]] = tuple(made[1])
            elif self.rng.random() < 0.02:
                break
        computed = list(self.shapes)[1:] or [self.RELU(self.inputs[0])]
        return finished(
            self, *dict.fromkeys([computed[-1], *(self.pick(computed) for _ in range(self.pick([0, 1, 2])))])
        )

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def act(self):
        return self.pick(["NONE", "NONE", "NONE", "RELU", "RELU6"])

    def axis(self, shape):
        return self.pick([axis for axis, n in enumerate(shape) if n > 0] or [None])

    def add_transpose(self, x, shape):
        order = tuple(self.rng.permutation(len(shape)).tolist())
        order = self.pick([order, NHWC, NCHW]) if len(shape) == 4 else order
        return self.TRANSPOSE(x, order), [shape[axis] for axis in order]

    def add_reshape(self, x, shape):
        new, at = list(shape), self.rng.integers(len(shape))
        how = self.pick(["join", "split", "insert"])
        if how == "join" and len(new) > 2:
            new[at : at + 2] = [max(math.prod(new[at : at + 2]), -1)]
        elif len(new) < 4:
            new[at : at + 1] = [2, new[at] // 2] if how == "split" and new[at] in (4, 6, 8) else [1, new[at]]
        return self.RESHAPE(x, tuple(new)), new

    def add_unary(self, x, shape):
        return getattr(self, self.pick(["RELU", "RELU6", "TANH", "NEG", "LOGISTIC", "HARD_SWISH"]))(x), shape

    def add_constant(self, x, shape):
        axis = self.pick([self.axis(shape), len(shape) - 1])
        sizes = [abs(n) if a == axis else 1 for a, n in enumerate(shape)]
        values = self.weights(*self.pick([sizes, sizes[axis:], []]))
        kind = self.pick(["ADD", "MUL", "MUL", "SUB", "DIV"])
        operands = [x, np.asarray(values + np.sign(values))][:: 1 if kind == "DIV" else self.pick([1, -1])]
        return getattr(self, kind)(*operands, act=self.act()), shape

    def add_binary(self, x, shape):
        def fits(other):
            return len(other) <= len(shape) and all(
                n in (1, m) for n, m in zip(other[::-1], shape[::-1], strict=False)
            )

        other = self.pick([y for y, sizes in self.shapes.items() if fits(sizes)])
        kind = self.pick(["ADD", "ADD", "SUB", "MUL"])
        return getattr(self, kind)(x, self.TANH(other) if kind == "MUL" else other, act=self.act()), shape

    def add_layer(self, x, shape):
        if len(shape) == 4 and -1 not in shape[1:] and self.rng.random() < 0.7:
            size, is_nchw = self.pick([1, 3]), self.rng.random() < 0.6
            if not is_nchw:
                return self.conv(x, shape[3], size=size, act=self.act()), (*shape[:3], 4)
            y = self.conv(self.TRANSPOSE(x, NHWC), shape[1], size=size, act=self.act())
            return self.TRANSPOSE(y, NCHW), (shape[0], 4, *shape[2:])
        if shape[-1] < 0:
            return None
        if self.rng.random() < 0.3:
            return self.BATCH_MATMUL(x, self.weights(shape[-1], 6), adjoint_lhs=False), (*shape[:-1], 6)
        return self.dense(x, shape[-1], 6, act=self.act()), (*shape[:-1], 6)

    def add_window(self, x, shape):
        if len(shape) != 4 or -1 in shape[1:]:
            return None
        stride, margins = self.pick([1, 2]), self.pick([(1, 1), (0, 1), (0, 2), (2, 1)])
        sides = [(n + sum(margins) - 3) // stride + 1 for n in shape[1:3]]
        if min(sides) < 1:
            return None
        padded = self.PADV2(x, ((0, 0), margins, margins, (0, 0)), self.pick([0.0, 0.0, -2.0]))
        if self.rng.random() < 0.5:
            return self.conv(padded, shape[3], stride=stride, padding="VALID"), (shape[0], *sides, 4)
        kind = self.pick(["MAX_POOL_2D", "AVERAGE_POOL_2D"])
        return self.pool(padded, kind, stride=stride), (shape[0], *sides, shape[3])

    def add_reduction(self, x, shape):
        axes, keeps = {self.axis(shape), self.axis(shape)}, self.rng.random() < 0.6
        keeps = keeps or len(shape) - len(axes) < 2
        y = getattr(self, self.pick(["MEAN", "SUM", "REDUCE_MAX"]))(x, tuple(axes), keep_dims=keeps)
        return y, [1 if axis in axes else n for axis, n in enumerate(shape) if keeps or axis not in axes]

    def add_part(self, x, shape):
        axis, new = self.axis(shape), list(shape)
        if shape[axis] % 2:
            new[axis] += 1
            return self.PAD(x, tuple((int(a == axis), 0) for a in range(len(shape)))), new
        new[axis] //= 2
        begin, how = tuple(new[a] * (a == axis) for a in range(len(shape))), self.pick([0, 1, 2, 3])
        if how == 0:
            return self.SLICE(x, begin, tuple(new)), new
        if how == 1:
            everything = (1 << len(shape)) - 1
            ends = (0,) * len(shape), (1,) * len(shape)
            return self.STRIDED_SLICE(
                x, begin, *ends, end_mask=everything, begin_mask=everything ^ 1 << axis
            ), new
        first, second = self.SPLIT(np.int32(axis), x, out=2, num_splits=2)
        self.shapes[first] = tuple(new)
        return self.ADD(first, second, act="NONE") if how == 2 else second, new

    def add_concatenation(self, x, shape):
        axis, other = self.axis(shape), self.pick([y for y, sizes in self.shapes.items() if sizes == shape])
        y = self.CONCATENATION(x, other, axis=axis - self.pick([0, len(shape)]))
        return y, [n * (1 + (a == axis)) for a, n in enumerate(shape)]

    def add_norm(self, x, shape):
        axes = self.pick([(len(shape) - 1,), (self.axis(shape),), (1, 2) if len(shape) == 4 else (1,)])
        centred = self.SUB(x, self.mean(x, *axes)) if self.rng.random() < 0.7 else x
        variance = self.ADD(self.mean(self.SQUARE(centred), *axes), 0.5)
        is_product = self.rng.random() < 0.5
        return self.MUL(centred, self.RSQRT(variance)) if is_product else self.DIV(
            centred, self.SQRT(variance)
        ), shape


@pytest.mark.parametrize("block", range(4 * SWEEP))
def test_random_graphs_keep_every_promise(block):
    removed = 0
    for seed in range(10 * block, 10 * block + 10):
        print("seed", seed)
        graph = RandomNet(seed).grow(steps=18)
        result, _ = optimized(graph, target=("circle", "tflite")[seed % 2])
        removed += len(graph.operators) - len(result.operators)
    assert removed > 10
