"""The search for the fewest layers that must be int16 in a uint8 model."""
