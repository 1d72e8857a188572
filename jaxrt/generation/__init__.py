"""Run a language model's prefill and decode graphs in turn, and work out how they fit together."""
