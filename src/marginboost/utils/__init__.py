"""Errors, array types, parallel loops, file writing and formatting, for every layer."""
