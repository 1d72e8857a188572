"""Tuning a quantized model on unlabelled records."""
