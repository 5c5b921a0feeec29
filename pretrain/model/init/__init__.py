"""Weight initialisation that serves any family. Each family has its own in its folder."""
