"""AdaBoost training: the estimator, its parameters, the boosting loop and the weak learners.

Each subpackage imports only from those after it: `tree` grows a tree, `data` holds the binned rows
and their weights, and `binning` maps feature values to bins.
"""
