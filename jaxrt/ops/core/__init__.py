"""What all operators share: the registry, binding, checks and helpers."""
