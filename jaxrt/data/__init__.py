"""Read input records from files, arrays and iterables."""
