"""Values and policies for any number of given positions, from a network or from a search."""
