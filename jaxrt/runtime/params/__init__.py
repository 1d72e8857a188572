"""Find a model's learnable weights, and check new values for them."""
