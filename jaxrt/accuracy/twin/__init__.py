"""The differentiable twin of a quantized model."""
