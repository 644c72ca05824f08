"""The worker: search, self-play, evaluation and delivery of games."""
