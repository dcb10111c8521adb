"""Sweeps: the scores of given rows at every value of one feature."""
