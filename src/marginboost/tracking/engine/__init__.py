"""Kernels and passes that score rows round by round and accumulate margin statistics."""
