"""Fine-tuning on labelled examples, and its scores. Each kind of label is a `Task`."""
