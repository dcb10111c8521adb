"""Exact path-dependent Shapley values of trees. `quadrature` describes the method."""
