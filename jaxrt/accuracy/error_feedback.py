"""Round a filter so that later weights make up for the errors of earlier ones, and correct its bias.

This is GPTQ (Frantar et al., 2023) in the form of LDLQ (Chee et al., 2023), which needs no inverse.
"""

from typing import NamedTuple

import numpy as np

_BLOCK = 64
_DAMPING = 0.002  # of each term's variance: few records make the terms look more alike than they are


class Grid(NamedTuple):
    """A row's weights are `scale` times the integers from `low` to `high`. Each is [groups, outputs].

    For `round_with_feedback`, the scale may also differ from term to term: [groups, outputs, terms].
    """

    scale: np.ndarray
    low: np.ndarray
    high: np.ndarray


def round_with_feedback(
    weights: np.ndarray, covariance: np.ndarray, grid: Grid, rows: int, damping: float | None = None
) -> np.ndarray:
    """Weights [groups, outputs, terms], moved so that rounding each to the nearest step gives the result.

    `covariance` is that of the inputs, [groups, terms, terms], as measured on so many `rows`.
    """
    variances = np.diagonal(covariance, axis1=1, axis2=2)
    terms = variances.shape[1]
    order = np.argsort(-variances.mean(axis=0), kind="stable")  # the weightiest first, while most can help
    feedback = _feedback(covariance, order, (_DAMPING if damping is None else damping) + terms / rows / 10)
    wanted = np.ascontiguousarray(weights.mT[:, order], np.float32)
    scales = grid.scale.mT[:, order] if grid.scale.ndim == 3 else grid.scale[:, None]
    scales = np.broadcast_to(np.ascontiguousarray(scales, np.float32), wanted.shape)
    moved, errors = np.empty_like(wanted), np.zeros_like(wanted)
    low, high = grid.low.astype(np.float32), grid.high.astype(np.float32)
    for start in range(0, terms, _BLOCK):
        block = slice(start, start + _BLOCK)
        moved[:, block] = wanted[:, block] + feedback[:, block, :start] @ errors[:, :start]
        for term in range(start, min(start + _BLOCK, terms)):
            moved[:, term] += (feedback[:, term, None, start:term] @ errors[:, start:term])[:, 0]
            steps = np.minimum(np.maximum(np.rint(moved[:, term] / scales[:, term]), low), high)
            errors[:, term] = wanted[:, term] - steps * scales[:, term]
    return moved[:, np.argsort(order)].mT


def damped(covariance: np.ndarray, damping: float) -> np.ndarray:
    """Raises the diagonal in place."""
    variances = np.diagonal(covariance, axis1=1, axis2=2)
    # A term that was always constant here may vary on other records, so it must not take on large errors.
    floor = np.median(variances, axis=1, keepdims=True) + 1e-3 * variances.mean(axis=1, keepdims=True)
    np.einsum("gii->gi", covariance)[:] += damping * (variances + floor) / 2 + np.float32(1e-30)
    return covariance


def _feedback(covariance: np.ndarray, order: np.ndarray, damping: float) -> np.ndarray:
    """Below the diagonal, the share of each earlier term's error that a term takes over."""
    backwards = order[::-1]
    lower = np.linalg.cholesky(damped(covariance.take(backwards, axis=1).take(backwards, axis=2), damping))
    lower /= np.diagonal(lower, axis1=1, axis2=2)[:, None].copy()
    return np.ascontiguousarray(lower.mT[:, ::-1, ::-1])


def nearest(weights: np.ndarray, grid: Grid) -> np.ndarray:
    scale, low, high = (column[..., None] for column in grid)
    return (np.clip(np.rint(weights / scale), low, high) * scale).astype(np.float32)
