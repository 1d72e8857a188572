"""Elementwise operators of two operands, with NumPy's broadcasting."""

from jax import Array

from .registry import operator


@operator("ADD", weights=(0, 1))
def add(a: Array, b: Array) -> Array:
    return a + b
