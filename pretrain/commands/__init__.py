"""The commands around a run: `check`, `evaluate`, `export` and `report`."""
