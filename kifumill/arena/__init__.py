"""Matches between models, USI engines and a random mover."""
