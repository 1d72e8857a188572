"""Reading and writing files safely. Nothing here knows what a model is."""
