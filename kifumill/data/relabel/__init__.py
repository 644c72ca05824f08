"""`kifumill relabel`: new scores, and if asked new policies, for stored positions."""
