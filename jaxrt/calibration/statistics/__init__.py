"""Statistics of tensors, each as init, update and merge."""
