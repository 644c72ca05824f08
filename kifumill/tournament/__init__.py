"""Round robins of the arena's matches, with one Elo fit."""
