"""`kifumill export`: a run's games in another program's format."""
