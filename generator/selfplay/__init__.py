"""Self-play: the game loop, where games start, resignation, and what is recorded."""
