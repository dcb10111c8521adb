"""The common model format: flat tree arrays, their evaluation, and the `.mboost` file."""
