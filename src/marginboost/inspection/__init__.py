"""Model review: datasets, checks, weak segments and the verdict."""
