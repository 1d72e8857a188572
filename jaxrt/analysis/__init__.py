"""Two models compared layer by layer."""
