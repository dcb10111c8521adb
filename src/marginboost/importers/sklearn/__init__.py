"""Importers for scikit-learn's ensembles."""
