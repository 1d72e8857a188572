"""Statistics of tensors: a file for each, behind the interface in statistic.py."""
