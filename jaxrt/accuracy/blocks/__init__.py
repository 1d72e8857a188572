"""Quantize a deep model one block at a time, so that memory holds the statistics of only one."""
