"""Other programs' notations for positions and games, as far as openings and conversion share them."""
