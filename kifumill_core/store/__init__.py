"""A run's games: one append-only log of batches, cut into shards."""
