"""From the checks' figures to causes."""
