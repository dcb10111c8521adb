"""Faults in a model's input columns: their detection, and their effect on its decisions."""
