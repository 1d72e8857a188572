"""Rewrite a float graph into a simpler one that computes the same function."""
