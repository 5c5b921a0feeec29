"""Fine-tuning on labelled examples, and its scores. A `Task` is a reader, a `Head` and its `Metric`s."""
