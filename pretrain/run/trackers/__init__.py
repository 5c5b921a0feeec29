"""--report-to: a run's rows, copied to Weights & Biases or MLflow by a client in a process of its own."""
