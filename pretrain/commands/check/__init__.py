"""The `check` command: a rehearsal with the run's own parts, which writes to the cache and nowhere else for good."""
