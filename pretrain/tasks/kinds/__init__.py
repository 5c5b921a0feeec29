"""The kinds of `Task`, one in each file. `table.py` chooses among them."""
