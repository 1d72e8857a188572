"""The files that hold ranges."""
