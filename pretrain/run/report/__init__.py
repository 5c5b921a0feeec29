"""The `report` command: a run's health, in words and a plot. It reads only, and needs no torch."""
