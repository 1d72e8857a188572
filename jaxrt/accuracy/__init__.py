"""Methods that win accuracy back, and the twin that they share."""
