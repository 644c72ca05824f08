"""Other programs' notations for positions and games, which openings and conversion share."""
