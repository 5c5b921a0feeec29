"""From settings to a plan, and from a plan to the batch and the learning rate of any step."""
