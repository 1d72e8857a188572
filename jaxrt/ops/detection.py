"""Non-maximum suppression. Results are padded with zeros, and equal scores go by index."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..errors import ModelError
from .core.registry import Require, operator

Rescore = Callable[[Array, Array], tuple[Array, Array]]
"""(scores, overlaps with the box just chosen) to (new scores, which boxes stay in the running)."""


@operator("NON_MAX_SUPPRESSION_V4", host=(2,))
def non_max_suppression_v4(
    boxes: Array,
    scores: Array,
    limit: np.ndarray,
    iou_threshold: Array,
    score_threshold: Array,
    *,
    require: Require,
) -> tuple[Array, Array]:
    sigma = jnp.zeros_like(score_threshold)
    indices, _, count = non_max_suppression_v5(
        boxes, scores, limit, iou_threshold, score_threshold, sigma, require=require
    )
    return indices, count


@operator("NON_MAX_SUPPRESSION_V5", host=(2,))
def non_max_suppression_v5(
    boxes: Array,
    scores: Array,
    limit: np.ndarray,
    iou_threshold: Array,
    score_threshold: Array,
    sigma: Array,
    *,
    require: Require,
) -> tuple[Array, Array, Array]:
    """A positive `sigma` makes it Soft-NMS: a lesser overlap lowers a score by exp(-iou^2 / (2 sigma))."""
    if scores.ndim != 1 or boxes.shape != (scores.size, 4):
        raise ModelError(
            f"its boxes and scores have shapes {list(boxes.shape)} and {list(scores.shape)}, "
            "expected [n, 4] and [n]"
        )
    if limit.item() < 0:
        raise ModelError(f"it may select {limit.item()} boxes, expected 0 or more")
    iou_threshold, score_threshold, sigma = (v.reshape(()) for v in (iou_threshold, score_threshold, sigma))
    require((iou_threshold >= 0) & (iou_threshold <= 1), "the IoU threshold must be from 0 to 1")
    require(sigma >= 0, "sigma must not be negative")
    rate = jnp.where(sigma > 0, -0.5 / jnp.where(sigma > 0, sigma, 1), 0)

    def rescore(scores: Array, iou: Array) -> tuple[Array, Array]:
        scores = scores * jnp.exp(rate * iou * iou)
        return scores, (iou < iou_threshold) & (scores > score_threshold)

    indices, scores, found = _select(boxes, scores, scores > score_threshold, limit.item(), rescore)
    return indices, scores, found.sum(dtype=jnp.int32)


@operator("CUSTOM:TFLite_Detection_PostProcess")
def detection_postprocess(
    encodings: Array,
    scores: Array,
    anchors: Array,
    *,
    max_detections: int,
    max_classes_per_detection: int,
    num_classes: int,
    nms_score_threshold: float,
    nms_iou_threshold: float,
    y_scale: float,
    x_scale: float,
    h_scale: float,
    w_scale: float,
    detections_per_class: int = 100,
    use_regular_nms: bool = False,
) -> tuple[Array, ...]:
    """An SSD's head: boxes, classes, scores and their count, all as floats."""
    background = scores.shape[-1] - num_classes
    if background not in (0, 1):
        raise ModelError(f"it has scores for {scores.shape[-1]} classes, but `num_classes` is {num_classes}")
    if scores.shape[:-1] != encodings.shape[:-1] or anchors.shape != (encodings.shape[1], 4):
        shapes = [list(operand.shape) for operand in (encodings, scores, anchors)]
        raise ModelError(f"its inputs have shapes {shapes}, expected one box and one score row per anchor")
    if not 0 < nms_iou_threshold <= 1:
        raise ModelError(f"its IoU threshold is {nms_iou_threshold}, expected more than 0 and at most 1")

    def select(boxes: Array, scores: Array, limit: int) -> tuple[Array, Array, Array]:
        eligible = scores >= nms_score_threshold
        return _select(boxes, scores, eligible, limit, lambda scores, iou: (scores, iou <= nms_iou_threshold))

    def detect(encodings: Array, scores: Array) -> tuple[Array, ...]:
        offsets = encodings[:, :4] / np.array([[y_scale, x_scale, h_scale, w_scale]], encodings.dtype)
        centres = offsets[:, :2] * anchors[:, 2:] + anchors[:, :2]
        halves = 0.5 * jnp.exp(offsets[:, 2:]) * anchors[:, 2:]
        boxes = jnp.concatenate([centres - halves, centres + halves], 1)
        if use_regular_nms:
            per_class = partial(select, boxes, limit=min(detections_per_class, max_detections))
            chosen, classes, best, found = _by_class(per_class, scores, max_detections)
            count = found.sum()
        else:
            overall = partial(select, boxes, limit=max_detections)
            chosen, classes, best, found = _by_anchor(overall, scores, max_classes_per_detection)
            count = found[::max_classes_per_detection].sum()
        columns = jnp.column_stack([boxes[chosen], classes.astype(best.dtype), best])
        columns = _padded(jnp.where(found[:, None], columns, 0), max_detections * max_classes_per_detection)
        return columns[:, :4], columns[:, 4], columns[:, 5], count.astype(best.dtype)

    return jax.vmap(detect)(encodings, scores[..., background:])


def _by_class(select: Callable[..., Any], scores: Array, limit: int) -> tuple[Array, ...]:
    """Suppress within each class, then keep the best of all: (anchors, classes, scores, found)."""
    chosen, best, found = jax.vmap(select, 1)(scores)
    _, order = lax.top_k(jnp.where(found, best, -jnp.inf).ravel(), min(limit, best.size))
    return chosen.ravel()[order], order // chosen.shape[1], best.ravel()[order], found.ravel()[order]


def _by_anchor(select: Callable[..., Any], scores: Array, classes_each: int) -> tuple[Array, ...]:
    """Suppress by each anchor's top score, then give each survivor `classes_each` rows."""
    top = jnp.take_along_axis(scores, lax.argmax(scores, 1, np.int32)[:, None], 1)[:, 0]
    chosen, _, found = select(top)
    best, classes = lax.top_k(scores[chosen], min(classes_each, scores.shape[1]))
    grids = jnp.broadcast_arrays(chosen[:, None], classes, best, found[:, None])
    return tuple(_padded(grid.T, classes_each).T.ravel() for grid in grids)


def _padded(rows: Array, count: int) -> Array:
    return jnp.pad(rows, [(0, count - len(rows))] + [(0, 0)] * (rows.ndim - 1))


def _select(
    boxes: Array, scores: Array, eligible: Array, limit: int, rescore: Rescore
) -> tuple[Array, Array, Array]:
    """Take the best remaining box, `limit` times: (indices, scores, whether there was one)."""
    if not scores.size:
        return jnp.zeros(limit, jnp.int32), jnp.zeros(limit, scores.dtype), jnp.zeros(limit, bool)
    low, high = jnp.minimum(boxes[:, :2], boxes[:, 2:]), jnp.maximum(boxes[:, :2], boxes[:, 2:])
    areas = (high - low).prod(1)

    def take(carried: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
        current, eligible = carried
        # Decay raises a negative score, but the reference applies it only once that box's turn has come.
        best = lax.argmax(jnp.where(eligible, jnp.minimum(current, scores), -jnp.inf), 0, np.int32)
        found = eligible[best]
        sides = jnp.minimum(high, high[best][None]) - jnp.maximum(low, low[best][None])
        shared = jnp.maximum(sides, 0).prod(1)
        iou = shared / jnp.where(shared > 0, areas + areas[best] - shared, 1)
        lowered, stays = rescore(current, iou)
        taken = jnp.where(found, best, 0), jnp.where(found, current[best], 0), found
        return (lowered, (eligible & stays).at[best].set(False)), taken

    indices, chosen, found = lax.scan(take, (scores, eligible), length=min(limit, scores.size))[1]
    return _padded(indices, limit), _padded(chosen, limit), _padded(found, limit)
