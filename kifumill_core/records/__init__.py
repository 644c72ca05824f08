"""A game, and the form in which games are spooled, sent and stored."""
