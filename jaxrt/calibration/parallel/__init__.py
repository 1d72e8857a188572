"""Sharing a calibration out over shards and workers."""
