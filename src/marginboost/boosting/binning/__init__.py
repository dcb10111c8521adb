"""Three passes over the training data: collect statistics, choose bin edges, encode the rows."""
