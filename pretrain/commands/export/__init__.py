"""The `export` command: a model for other tools, with its card, verified in them."""
