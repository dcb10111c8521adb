"""The search for segments in which a model is miscalibrated."""
