"""Saving a calibration as it goes, and resuming it."""
