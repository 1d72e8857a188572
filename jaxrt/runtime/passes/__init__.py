"""Rewrites of a lowered program that make it faster."""
