"""Recorded ranges: their table, estimators, merging, embedding and files."""
