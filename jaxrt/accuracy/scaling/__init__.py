"""Moving scale between channels, and choosing the operators that need 16 bits."""
