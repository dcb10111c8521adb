"""Dask collections as sources of batches, and stateful actors on the workers that store them."""
