"""Ranges: measured on the device, stored, and put on a model."""
