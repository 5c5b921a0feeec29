"""The `report` command: one run's health or several runs' curves, as text and a plot. It needs no torch."""
