"""Kernels that XLA's CPU backend runs faster than the reference ones."""
