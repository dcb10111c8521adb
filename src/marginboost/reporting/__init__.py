"""The HTML report. It takes a `Review` and computes no statistics."""
