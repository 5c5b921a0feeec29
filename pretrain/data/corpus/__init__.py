"""The tokenized corpus on disk: building it, opening it and checking it."""
