"""Binned training data: shards in this process or on Dask workers, and their kernels."""
