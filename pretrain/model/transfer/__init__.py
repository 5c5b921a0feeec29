"""Starting a model from the weights of one with other words, positions, depth or width."""
