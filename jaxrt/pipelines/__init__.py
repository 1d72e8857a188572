"""The public verbs, each a short list of steps."""
