"""Arrays, frames, files and Dask collections as re-readable batches of typed columns."""
