"""Commands that take the flags of ONE's tools."""
