"""Find layer, RMS and instance norms in their common spellings, and give each target's form of them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...graph.edit.draft import Draft, Op, Range, Value
from ...graph.edit.patterns import either_way
from ..building import become_reshape, derived, elementwise, emit, folded, indices, operator, reshaped, stored
from ..intervals import difference, extremes, range_of, tightest
from ..matching import data, is_constant, private_source, reduced_axes, rule, scalar, source, with_constant
from ..shapes import Shape, can_reshape_to, dims, extents, fits_into, rank


@dataclass(frozen=True)
class _Norm:
    """(x - mean) / sqrt(variance + epsilon) * gamma. An RMS norm has no mean."""

    x: Value
    mean: Value | None
    axes: Shape
    epsilon: Value
    gamma: Value | None


def _averaged(value: Value) -> tuple[Value, Shape] | None:
    """What `value` is the mean of, and along which axes."""
    mean = source(value, "MEAN")
    axes = reduced_axes(mean) if mean and mean.options.get("keep_dims") else None
    return (mean.sources[0], axes) if mean and axes else None


def _squared(value: Value) -> Value | None:
    op = source(value, "MUL", "SQUARE")
    return op.sources[0] if op and op.sources[0] is op.sources[-1] else None


def _moments(variance: Value) -> Iterator[tuple[Value, Value | None, Shape]]:
    """Each (x, mean, axes) of which this is the variance, or with no mean the mean square."""
    if average := _averaged(variance):
        squares, axes = average
        root = _squared(squares)
        for x, mean in either_way(source(squares, "SQUARED_DIFFERENCE") or source(root, "SUB")):
            if _averaged(mean) == (x, axes):
                yield x, mean, axes
        if root:
            yield root, None, axes
    # E[x^2] - E[x]^2, which Flax keeps from falling below zero.
    clamp = source(variance, "RELU")
    sub = source(clamp.sources[0] if clamp else variance, "SUB", may_be_fused=True)
    if sub and sub.activation in ("NONE", "RELU") and (average := _averaged(sub.sources[0])):
        base, centre = _squared(average[0]), _squared(sub.sources[1])
        if base and centre and _averaged(centre) == (base, average[1]):
            yield base, centre, average[1]


def _with_gamma(value: Value) -> Iterator[tuple[Value, Value | None]]:
    yield value, None
    yield from with_constant(source(value, "MUL"))


def _norms(op: Op) -> Iterator[_Norm]:
    """The ways in which this MUL or DIV is a norm."""
    operands = list(either_way(op))[: 2 if op.kind == "MUL" else 1]
    for top, bottom in operands if op.activation == "NONE" and op.outputs[0].is_float else ():
        for factor, outer in _with_gamma(bottom) if op.kind == "MUL" else [(bottom, None)]:
            root = source(factor, "RSQRT" if op.kind == "MUL" else "SQRT")
            for variance, epsilon in with_constant(source(root.sources[0], "ADD") if root else None):
                for x, mean, axes in _moments(variance):
                    for centred, gamma in [(top, outer)] if outer else _with_gamma(top):
                        sub = source(centred, "SUB")
                        is_match = bool(sub and sub.sources == [x, mean]) if mean else centred is x
                        is_match &= scalar(epsilon) is not None and rank(epsilon) <= rank(x)
                        if is_match and (not gamma or fits_into(gamma.tensor.shape, x)):
                            yield _Norm(x, mean, axes, epsilon, gamma)


def _centred(x: Value, mean: Value | None) -> Value:
    if not mean:
        return x
    bounds = range_of("SUB", [x, mean])
    for op in mean.readers:
        if op.kind == "SQUARED_DIFFERENCE" and x in op.sources and (squares := op.outputs[0].range):
            bounds = tightest(bounds, _roots(squares[1]))
    return elementwise("SUB", [x, mean], x, "/centred", bounds)


def _roots(square: float) -> Range:
    return -math.sqrt(abs(square)), math.sqrt(abs(square))


def _per_channel(norm: _Norm, named: Value) -> Value | None:
    """Gamma as a vector for the last axis."""
    channels, values = norm.x.tensor.signature[-1], data(norm.gamma) if norm.gamma else np.ones(1)
    if channels < 0 or math.prod(values.shape[:-1]) > 1:
        return None
    if norm.gamma and values.shape == (channels,):
        return norm.gamma
    return stored(named.name + "/gamma", np.broadcast_to(values.ravel(), channels))


@rule("SQUARE", "SQUARED_DIFFERENCE")
def square_by_mul(op: Op, draft: Draft) -> bool:
    """The squares of a variance, so that they and what follows keep their names and ranges."""
    if not all(reader.kind == "MEAN" for reader in op.outputs[0].readers):
        return False
    roots = op.sources if op.kind == "SQUARE" else []
    for x, mean in either_way(op):
        if (average := _averaged(mean)) and average[0] is x:
            roots = [_centred(x, mean)]
    if roots:
        op.become(operator("MUL"), roots * 2)
    return bool(roots)


@rule("ADD", "SUB")
def centre_before_scaling(op: Op, draft: Draft) -> bool:
    """TensorFlow's x * s + (beta - mean * s) becomes (x - mean) * s + beta."""
    y = op.outputs[0]
    for first, second in list(either_way(op))[: 2 if op.kind == "ADD" else 1]:
        rest = private_source(second, "SUB") if op.kind == "ADD" else None
        beta, shift = rest.sources if rest else (None, second)
        if op.kind == "ADD" and not is_constant(beta):
            continue
        for x, scale in either_way(private_source(first, "MUL")):
            for mean, other in either_way(private_source(shift, "MUL")):
                average = _averaged(mean)
                if other is not scale or not average or average[0] is not x or dims(scale) is None:
                    continue
                factors, fused = [_centred(x, mean), scale], op.activation
                if not beta:
                    op.become(operator("MUL", fused_activation_function=fused), factors)
                    return True
                undone = difference(y.range, extremes(data(beta))) if y.range and fused == "NONE" else None
                scaled = elementwise(
                    "MUL", factors, y, "/unshifted", tightest(undone, range_of("MUL", factors))
                )
                op.become(operator("ADD", fused_activation_function=fused), [scaled, beta])
                return True
    return False


@rule("MUL", "DIV")
def fuse_instance_norm(op: Op, draft: Draft) -> bool:
    y = op.outputs[0]
    for norm in _norms(op):
        if norm.mean and rank(norm.x) == 4 and norm.axes == (1, 2) and (gamma := _per_channel(norm, y)):
            beta = stored(y.name + "/beta", np.zeros(gamma.tensor.shape))
            op.become(operator("INSTANCE_NORM", epsilon=scalar(norm.epsilon)), [norm.x, gamma, beta])
            return True
    return False


@rule("MUL", "DIV")
def fuse_rms_norm(op: Op, draft: Draft) -> bool:
    """A layer norm is the RMS norm of x - mean, whose squares then never have to be stored."""
    y = op.outputs[0]
    for norm in _norms(op):
        if norm.axes != (rank(norm.x) - 1,) or not (gamma := _per_channel(norm, y)):
            continue
        x, made = _centred(norm.x, norm.mean), operator("RMS_NORM", epsilon=scalar(norm.epsilon))
        if rank(x) in (3, 4):  # all that ONE's kernels take
            op.become(made, [x, gamma])
            return True
        if can_reshape_to(dims(y)) and dims(y) == dims(x):
            shape, signature = x.tensor.shape, x.tensor.signature
            count = math.prod(shape[:-1])
            rows = reshaped(x, [(1, 1), (count, -1 if -1 in signature else count), extents(x)[-1]])
            return become_reshape(
                op, emit(derived(y, "/reshaped", extents(rows), y.range), made, [rows, gamma])
            )
    return False


@rule("MUL", "DIV")
def respell_norm(op: Op, draft: Draft) -> bool:
    """As MEAN, SUB, MUL by itself, MEAN, ADD, RSQRT, MUL, and MUL by gamma."""
    norm = next(_norms(op), None)
    if not norm:
        return False
    factors = _factors(norm, op.outputs[0])
    if op.kind == "MUL" and set(factors) == set(op.sources):
        return False
    op.become(operator("MUL"), factors)
    return True


@rule("RMS_NORM", "INSTANCE_NORM")
def spell_out_norm(op: Op, draft: Draft) -> bool:
    """TFLite has neither operator."""
    (x, *weights), y = op.sources, op.outputs[0]
    if rank(x) < 1 or not all(map(is_constant, weights)):
        return False
    axes = (1, 2) if op.kind == "INSTANCE_NORM" and rank(x) == 4 else (rank(x) - 1,)
    shape = (-1, 1) if op.kind == "INSTANCE_NORM" and rank(x) == 3 else (-1,)
    gamma, *beta = (w if rank(w) == len(shape) == 1 else folded(w, data(w).reshape(shape)) for w in weights)
    mean = _mean(x, axes, x, "/mean") if op.kind == "INSTANCE_NORM" else None
    epsilon = stored(y.name + "/epsilon", op.options.get("epsilon", 0))
    factors = _factors(_Norm(x, mean, axes, epsilon, gamma), y)
    inputs = [elementwise("MUL", factors, y, "/unshifted"), *beta] if beta else factors
    op.become(operator("ADD" if beta else "MUL", fused_activation_function=op.activation), inputs)
    return True


def _mean(x: Value, axes: Shape, named: Value, suffix: str) -> Value:
    shape = [(1, 1) if axis in axes else extent for axis, extent in enumerate(extents(x))]
    result = derived(named, suffix, shape, x.range)
    return emit(result, operator("MEAN", keep_dims=True), [x, indices(result, "axes", axes)])


def _factors(norm: _Norm, y: Value) -> list[Value]:
    """The operands of the last MUL of the spelled-out form. What the graph has of it already is used."""
    centred = _centred(norm.x, norm.mean)
    variance = _mean(elementwise("MUL", [centred, centred], y, "/squares"), norm.axes, y, "/variance")
    padded = elementwise("ADD", [variance, norm.epsilon], y, "/padded_variance")
    factors = [centred, elementwise("RSQRT", [padded], y, "/rsqrt")]
    if not norm.gamma:
        return factors
    bounds, sizes = range_of("MUL", factors), [norm.x.tensor.signature[axis] for axis in norm.axes]
    if bounds and -1 not in sizes:  # n values with a mean square of 1
        bounds = tightest(bounds, _roots(math.prod(sizes)))
    return [elementwise("MUL", factors, y, "/normalized", bounds), norm.gamma]
