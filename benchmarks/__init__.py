"""Speed, memory and accuracy against the best peer in the same run: `python -m benchmarks`."""
