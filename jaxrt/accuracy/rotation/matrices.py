"""Make the orthogonal matrices: Hadamard's with random signs, or one learned from the weights.

Each maps the vector of ones to itself. So a mean over the channels keeps its value, and a layer norm
commutes with the rotation as an RMS norm does.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_ROWS_AT_ONCE = 2048
_MOMENTUM, _FIRST_RATE, _FASTER, _SLOWER = 0.8, 0.05, 1.2, 0.4


def mixing_matrix(size: int, seed: int) -> np.ndarray:
    """Hadamard's for the largest power of two that divides `size`, times a random rotation for the rest."""
    random, power = np.random.default_rng([seed, size]), size & -size
    matrix = np.linalg.qr(random.normal(size=(size // power,) * 2))[0]
    while len(matrix) < size:
        matrix = np.kron(matrix, np.array([[1, 1], [1, -1]]) / 2**0.5)
    matrix *= random.choice([-1, 1], (size, 1))
    mirror = matrix.sum(axis=0) - 1  # the reflection in it takes the image of the ones back to them
    if (length := mirror @ mirror) > 1e-12:
        matrix -= np.outer(matrix @ mirror, 2 * mirror / length)
    return matrix.astype(np.float32)


def learned_matrix(
    vectors: np.ndarray, start: np.ndarray, steps: int, on_step: Callable[[], object] = lambda: None
) -> np.ndarray:
    """The rotation under which the rows of `vectors` have the shortest tails, and so need the finest grids.

    As in SpinQuant (Liu et al., 2025), it descends by Cayley steps, which keep it orthogonal. The loss is
    the mean fourth power, which stands for the rounding error and needs no records. It never rises.
    """
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors) / len(start))[:, None]
    width = min(_ROWS_AT_ONCE, len(vectors))
    units = np.zeros((-(-len(vectors) // width) * width, len(start)), np.float32)
    np.divide(vectors, lengths, out=units[: len(vectors)], where=lengths > 0)
    blocks = jnp.asarray(units.reshape(-1, width, len(start)))
    matrix, rate, velocity = start.astype(np.float64), _FIRST_RATE, np.zeros(())
    loss, slope = _loss_and_slope(blocks, start)
    for _ in range(steps):
        turn = _MOMENTUM * velocity - rate * np.asarray(slope, np.float64)
        turn -= turn.mean(axis=0)
        turn -= turn.mean(axis=1, keepdims=True)
        identity = np.eye(len(turn))
        trial = matrix @ np.linalg.solve(identity - turn / 2, identity + turn / 2)
        found = _loss_and_slope(blocks, trial.astype(np.float32))
        if found[0] < loss:
            (loss, slope), matrix, velocity, rate = found, trial, turn, rate * _FASTER
        else:
            velocity, rate = np.zeros(()), rate * _SLOWER
        on_step()
    return matrix.astype(np.float32)


@jax.jit
def _loss_and_slope(blocks: Array, matrix: Array) -> tuple[Array, Array]:
    """The slope is by the angles of a further turn, and so is skew-symmetric."""

    def add(total: Array, block: Array) -> tuple[Array, None]:
        turned = jnp.matmul(block, matrix, precision="highest")
        return total + jnp.matmul(turned.T, turned**3, precision="highest"), None

    products = lax.scan(add, jnp.zeros_like(matrix), blocks)[0] / (blocks.shape[0] * blocks.shape[1])
    return jnp.trace(products) / len(matrix), products - products.T
