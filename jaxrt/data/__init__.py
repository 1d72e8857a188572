"""Records from files, arrays and iterables."""
