"""Margins of a model on a sample: traces, comparisons, contributions and row diagnostics."""
