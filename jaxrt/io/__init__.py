"""Read and write files safely. Nothing here knows what a model is."""
