"""Numba compilation: decorators, compiler changes, the kernel cache, SIMD and the thread pool."""
