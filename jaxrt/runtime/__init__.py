"""A graph as a JAX function."""
