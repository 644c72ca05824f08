"""A run's games: one append-only log of game batches, cut into shards."""
