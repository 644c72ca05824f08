"""`kifumill export` and `kifumill import`: a run's games to and from other programs' files."""
