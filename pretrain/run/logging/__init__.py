"""What rank 0 tells of a run: the console, metrics.jsonl and TensorBoard."""
