"""What keeps a job safe from outside events: the folder's lock, signals and the stall watchdog."""
