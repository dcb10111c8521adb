"""Matplotlib figures. They display results and compute no statistics."""
