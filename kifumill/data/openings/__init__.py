"""`kifumill openings`: distinct, balanced start positions."""
