"""Operators on quantized tensors: exact integer kernels, and the float kernels for the rest."""
