"""Run an optimized graph and its original on the same records, and refuse a difference."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ..errors import JaxrtError, quoted
from ..graph import Tensor
from ..runtime.model import Model

Record = Sequence[np.ndarray]

TOLERANCE = 2e-4  # of an output's largest magnitude, or of 1
_MOST_TIES = 1e-3  # the share of integer outputs, such as classes by pixel, that a last bit may flip
_UNKNOWN_SIZE = 32  # for a side that varies: five halvings leave a whole number


def seeded_records(model: Model, seed: int) -> list[Record]:
    """Two records that the model accepts, with a batch of 2 if it takes one. None if it accepts none."""
    generator = np.random.default_rng(seed)
    # Zero and one are valid as tokens, masks and most indices. A divisor needs ones, a single row zeros.
    for whole_numbers in ((0, 1), (1, 1), (0, 0)):
        for shapes in _shapes_to_try(model.inputs):
            records: list[Record] = [
                [
                    _draw(generator, *each, whole_numbers, is_signed)
                    for each in zip(model.inputs, shapes, strict=True)
                ]
                for is_signed in (True, False)  # positive values get through roots and logarithms
            ]
            with suppress(JaxrtError):
                for record in records:
                    model(*record)
                return records
    return []


def _shapes_to_try(inputs: Sequence[Tensor]) -> Iterator[tuple[tuple[int, ...], ...]]:
    def shape(tensor: Tensor, batch: int, side: int) -> tuple[int, ...]:
        axes = enumerate(zip(tensor.shape, tensor.signature, strict=True))
        return tuple(max(n, side if axis else batch) if size < 0 else n for axis, (n, size) in axes)

    sizes = ((2, _UNKNOWN_SIZE), (1, _UNKNOWN_SIZE), (1, 1))
    yield from dict.fromkeys(tuple(shape(tensor, *each) for tensor in inputs) for each in sizes)


def _draw(
    generator: np.random.Generator,
    tensor: Tensor,
    shape: tuple[int, ...],
    whole_numbers: tuple[int, int],
    is_signed: bool,
) -> np.ndarray:
    if tensor.is_quantized:
        return generator.integers(0, 100, shape).astype(tensor.dtype)
    if tensor.dtype.kind in "biu":
        return generator.integers(*whole_numbers, shape, endpoint=True).astype(tensor.dtype)
    return (generator.normal(size=shape) if is_signed else generator.uniform(0.1, 1, shape)).astype(
        tensor.dtype
    )


def largest_difference(tensor: Tensor, found: Any, expected: Any, record: int) -> float:
    """As a share of the output's largest magnitude, or of 1. Past the tolerance it is an error."""
    found, expected = np.asarray(found), np.asarray(expected)
    if found.shape != expected.shape:
        raise _mismatch(tensor, record, f"has shape {list(found.shape)}, expected {list(expected.shape)}")
    if tensor.dtype.kind in "biu":
        steps = np.abs(found.astype(np.longdouble) - expected.astype(np.longdouble))
        wrong = np.count_nonzero(steps > tensor.is_quantized)
        if wrong > _MOST_TIES * steps.size:
            raise _mismatch(tensor, record, f"differs in {wrong} of {steps.size} values")
        return 0
    found, expected = found.astype(np.complex128), expected.astype(np.complex128)
    differs = (found != expected) & ~np.isnan(expected)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    with np.errstate(invalid="ignore"):
        share = float(np.abs(found[differs] - expected[differs]).max(initial=0) / largest)
    if not share <= TOLERANCE:
        raise _mismatch(tensor, record, f"differs by {share:.2g} of its size, expected at most {TOLERANCE}")
    return share


def _mismatch(tensor: Tensor, record: int, what: str) -> JaxrtError:
    return JaxrtError(
        f"the optimized model does not match the original: on record {record}, output {quoted(tensor.name)} "
        f"{what}. If the records are not like the model's real inputs, give some with --data. "
        "Otherwise leave out the rule at fault with --skip, and please report it."
    )
