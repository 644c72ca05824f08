"""Games between two players, under a referee."""
