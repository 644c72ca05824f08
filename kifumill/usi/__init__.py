"""A model as a USI engine."""
