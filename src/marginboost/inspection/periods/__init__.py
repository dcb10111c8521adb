"""A review over time: periods, the changes between them, and their table."""
