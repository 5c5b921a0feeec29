"""What is kept on the disk: atomic writes, the lock, run folders, checkpoints, and migrations of older formats."""
