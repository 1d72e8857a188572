"""Scales, and the graph passes that apply them."""
