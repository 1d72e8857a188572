"""The commands. Each parses its flags, calls one pipeline and prints."""
