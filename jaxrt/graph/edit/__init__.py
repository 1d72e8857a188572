"""Changing a graph: `Draft`, patterns, and the driver that applies rules."""
