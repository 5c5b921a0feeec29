"""A training run: its plan, state and loop, with the checkpoints, logging and supervision around them."""
