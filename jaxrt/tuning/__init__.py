"""Winning accuracy back: the differentiable twin, tuning, and the search for mixed precision."""
