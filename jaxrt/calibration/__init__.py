"""Measuring statistics of a model's tensors over a data set."""
