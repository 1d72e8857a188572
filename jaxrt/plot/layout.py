"""Lay an acyclic graph out in layers, after Gansner, Koutsofios, North and Vo (1993).

Nodes go in rows such that edges are short, each row is ordered for few crossings, and nodes move along their
rows until edges are straight. The first and the last step are linear programs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.optimize import linprog
from scipy.sparse import coo_array, eye_array, hstack, vstack

Edge = tuple[int, int]
_SWEEPS = 8
_PULLS = (1, 2, 8)  # to straighten a link, by how many of its ends are bends: long edges bend least


@dataclass(frozen=True)
class Layout:
    """Points are the nodes, followed by the bends at which long edges pass through a row."""

    rows: list[int]
    across: np.ndarray  # each point's centre along its row; the layout starts at 0
    links: list[Edge]  # from a point to one in the next row
    breadth: float


def rows_of(count: int, edges: Sequence[Edge]) -> list[int]:
    """Every edge leads to a later row, and the sum of their lengths is least."""
    if not edges:
        return [0] * count
    lengths = _differences(edges, count)
    # The small cost of every row settles ties: a side branch starts as early as it can.
    rows = _solved(lengths.sum(axis=0) + 0.5 / count, -lengths, -np.ones(len(edges)))
    return np.unique(np.round(rows), return_inverse=True)[1].tolist()


def lay_out(breadths: Sequence[float], edges: Sequence[Edge], gap: float) -> Layout:
    """`breadths` are the nodes' sizes along a row."""
    rows = rows_of(len(breadths), edges)
    links = _with_bends(rows, edges)
    sizes = np.r_[breadths, np.zeros(len(rows) - len(breadths))]
    across = _straightened(_ordered(rows, links), links, sizes, len(breadths), gap)
    across -= (across - sizes / 2).min()
    return Layout(rows, across, links, float((across + sizes / 2).max()))


def _with_bends(rows: list[int], edges: Sequence[Edge]) -> list[Edge]:
    """Appends the bends to `rows`. The edges that leave one node share theirs."""
    bends: dict[tuple[int, int], int] = {}
    links: dict[Edge, None] = {}
    for source, target in edges:
        passed = range(rows[source] + 1, rows[target])
        for row in passed:
            if bends.setdefault((source, row), len(rows)) == len(rows):
                rows.append(row)
        links.update(dict.fromkeys(pairwise([source, *(bends[source, row] for row in passed), target])))
    return list(links)


def _ordered(rows: list[int], links: list[Edge]) -> list[list[int]]:
    """Sort each row by the mean place of its neighbours, downwards and upwards in turn; keep the best."""
    above: list[list[int]] = [[] for _ in rows]
    below: list[list[int]] = [[] for _ in rows]
    for source, target in links:
        below[source].append(target)
        above[target].append(source)
    order: list[list[int]] = [[] for _ in range(max(rows) + 1)]
    for point, row in enumerate(rows):
        order[row].append(point)
    place = {point: i for row in order for i, point in enumerate(row)}

    def crossings() -> int:
        count = 0
        for row in order:
            ends = np.array([end for point in row for end in sorted(place[p] for p in below[point])])
            count += int(np.triu(ends[:, None] > ends).sum())
        return count

    best, fewest = [list(row) for row in order], crossings()
    for sweep in range(_SWEEPS):
        if not fewest:
            break
        neighbours = below if sweep % 2 else above
        for points in reversed(order) if sweep % 2 else order:
            # A point with no neighbour on that side keeps its place. Ties flip in every other pair of sweeps.
            movable = [point for point in points if neighbours[point]][:: -1 if sweep & 2 else 1]
            moved = iter(
                sorted(movable, key=lambda p: sum(place[n] for n in neighbours[p]) / len(neighbours[p]))
            )
            points[:] = [next(moved) if neighbours[point] else point for point in points]
            place.update((point, i) for i, point in enumerate(points))
        if (count := crossings()) < fewest:
            best, fewest = [list(row) for row in order], count
    return best


def _straightened(
    order: list[list[int]], links: list[Edge], sizes: np.ndarray, nodes: int, gap: float
) -> np.ndarray:
    """The unknowns are each point's place, then each link's slant."""
    beside = [pair for row in order for pair in pairwise(row)]
    if not beside:
        return np.zeros(len(sizes))
    slants, spare = _differences(links, len(sizes)), eye_array(len(links))
    apart = hstack([-_differences(beside, len(sizes)), coo_array((len(beside), len(links)))])
    limits = vstack([hstack([slants, -spare]), hstack([-slants, -spare]), apart])
    distances = [(sizes[left] + sizes[right]) / 2 + gap for left, right in beside]
    pulls = [_PULLS[(source >= nodes) + (target >= nodes)] for source, target in links]
    # A slight pull to one side settles ties, in favour of a narrow layout.
    costs = np.r_[np.full(len(sizes), 0.1), pulls]
    return _solved(costs, limits, np.r_[np.zeros(2 * len(links)), np.negative(distances)])[: len(sizes)]


def _differences(pairs: Sequence[Edge], count: int) -> coo_array:
    """A row for each pair: the second unknown less the first."""
    where = np.repeat(np.arange(len(pairs)), 2), np.array(pairs, int).ravel()
    return coo_array((np.tile([-1.0, 1.0], len(pairs)), where), shape=(len(pairs), count))


def _solved(costs: np.ndarray, limits: coo_array, bounds: np.ndarray) -> np.ndarray:
    """The simplex method ends on a corner, which for the rows is whole numbers."""
    return linprog(costs, limits, bounds, method="highs-ds").x
