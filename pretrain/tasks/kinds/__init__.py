"""The kinds of `Task`, one a file, with their heads and scores. `table.py` chooses among them."""
