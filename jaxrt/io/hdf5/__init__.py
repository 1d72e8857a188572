"""HDF5 input that is checked before the library sees it, and output that cannot crash it."""
