"""Random one-operator cases. A family runs side by side in one model, which saves most compiles."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import numpy as np
import pytest
from agreement import SWEEP, assert_agrees, with_rng
from builder import Builder, litert

RECORDS = 2
NUMBERS = "float32 int32 int64"
ANY_TYPE = "float32 int8 uint8 int16 int32 int64 bool"


@dataclass
class Fed:
    """A model input: the first axis counts records."""

    records: np.ndarray

    @property
    def dtype(self):
        return self.records.dtype

    @property
    def shape(self):
        return self.records.shape[1:]


@dataclass
class Case:
    """Inputs that are not `Fed` are constants. `definition` stands in where LiteRT has no kernel."""

    kind: str
    inputs: list
    table: str | None = None
    options: dict = field(default_factory=dict)
    out: list | None = None  # the outputs' types; by default one, of the first input's type
    definition: Callable | None = None

    def add_to(self, builder):
        inputs = [builder.input(x.shape, x.dtype) if isinstance(x, Fed) else x for x in self.inputs]
        shown = [f"{x.dtype}{list(x.shape)}" if isinstance(x, Fed) else x.tolist() for x in self.inputs]
        name = f"{self.kind} {shown} {self.options} {len(builder.operators)}"
        types = self.out or [self.inputs[0].dtype]
        outputs = [builder.tensor((), dtype, f"{name}:{n}") for n, dtype in enumerate(types)]
        return builder.op(self.kind, inputs, self.table, out=outputs, **self.options)

    def graph(self):
        builder = Builder()
        return builder.graph(*self.add_to(builder))

    def record(self, number):
        return [np.asarray(x.records[number]) for x in self.inputs if isinstance(x, Fed)]

    def expected(self, fed):
        """Takes this case's inputs from the iterator `fed`."""
        if self.definition is None:
            return litert(self.graph(), *(next(fed) for x in self.inputs if isinstance(x, Fed)))
        result = self.definition(*(next(fed) if isinstance(x, Fed) else x for x in self.inputs))
        return result if isinstance(result, list) else [result]


@dataclass
class Draw:
    """With `wide`, 64-bit types are likely; without, there is none, so the model runs with x64 off."""

    rng: np.random.Generator
    wide: bool = False

    def integer(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def flag(self):
        return bool(self.integer(0, 1))

    def choice(self, options):
        return options[self.integer(0, len(options) - 1)]

    def dtype(self, names):
        wide = [name for name in names.split() if name.endswith(("t64", "128"))]
        narrow = [name for name in names.split() if name not in wide]
        return np.dtype(self.choice(wide if wide and self.wide and self.flag() else narrow))

    def shape(self, lowest_rank=1, highest_rank=4):
        return [self.integer(1, 4) for _ in range(self.integer(lowest_rank, highest_rank))]

    def broadcasting_to(self, shape):
        return [self.choice([1, size, size]) for size in shape[self.integer(0, len(shape)) :]]

    def axis(self, rank):
        return self.integer(-rank, rank - 1)

    def indices(self, values):
        return np.array(values, self.dtype("int32 int64"))

    def fed(self, shape, dtype="float32", low=-8, high=8):
        """Integers include both ends."""
        dtype = self.dtype(dtype) if isinstance(dtype, str) else dtype
        size = (RECORDS, *shape)
        if dtype.kind == "b":
            return Fed(self.rng.random(size) < 0.5)
        if dtype.kind in "iu":
            low = np.maximum(low, np.iinfo(dtype).min)
            return Fed(self.rng.integers(low, high, size, endpoint=True).astype(dtype))
        real, imaginary = self.rng.uniform(low, high, (2, *size))
        return Fed((real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype))


def int32(values):
    return np.array(values, np.int32)


def check(draw, cases, *, batched=True, tolerance=1e-5):
    builder = Builder()
    if draw.wide:
        cases = [*cases, Case("NEG", [draw.fed([], np.dtype(np.int64))])]  # turns x64 on, whatever was drawn
    outputs = [output for case in cases for output in case.add_to(builder)]
    records = [[value for case in cases for value in case.record(number)] for number in range(RECORDS)]

    def reference(*record):
        fed = iter(record)
        return [value for case in cases for value in case.expected(fed)]

    # Every way of running costs compiles, so outside a sweep the two widths share them out.
    eager, vmapped = SWEEP > 1 or not draw.wide, SWEEP > 1 or draw.wide
    graph = builder.graph(*outputs)
    assert_agrees(graph, records, reference, tolerance=tolerance, eager=eager, batched=batched and vmapped)
    if batched and vmapped:
        _lower_gradient(builder.model(*outputs), records[0])


def _lower_gradient(model, record):
    """Under a caller's jit and grad, with x64 off outside the model, is where type errors surface."""
    refused = {op.inputs[0] for op in model.graph.operators if op.kind == "BITCAST"}
    inputs = zip(record, model.inputs, strict=True)
    floats = {n: x for n, (x, t) in enumerate(inputs) if x.dtype == np.float32 and t.index not in refused}

    def total(floats):
        outputs = model(*(floats.get(n, value) for n, value in enumerate(record)))
        loss = sum((output.sum() for output in outputs if output.dtype == np.float32), np.float32(0))
        return loss, outputs

    jax.jit(jax.grad(total, has_aux=True)).lower(floats)


def family(test):
    """Give the test a `Draw` as `draw`, once with x64 off and once with it on."""

    @pytest.mark.parametrize(
        "wide", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["32-bit", "64-bit"]
    )
    @with_rng(1)
    def run(wide, rng):
        test(Draw(rng.spawn(2)[wide], wide))

    run.__name__ = test.__name__
    return run


def run(kind, *inputs, table=None, out=None, **options):
    """jaxrt's outputs for one operator whose inputs all arrive at run time."""
    case = Case(kind, [Fed(np.asarray(x)[None]) for x in inputs], table, options, out)
    builder = Builder()
    return builder.model(*case.add_to(builder))(*inputs)
