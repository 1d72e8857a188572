"""The `jaxrt` command."""
