"""Finding users' files, and reading them as documents."""
