"""The `compare` command: several models on one task, with intervals over seeds and test examples."""
