"""`kifumill convert`: from file to file, between any two formats."""
