"""Saving and loading a session's state, in ORTTrainer's flat and nested formats."""
