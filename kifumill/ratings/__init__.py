"""A run's Elo curve."""
