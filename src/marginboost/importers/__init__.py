"""Importers that convert the models of other libraries to an `Ensemble`."""
