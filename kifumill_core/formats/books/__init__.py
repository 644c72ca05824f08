"""Files of start positions, in which any one can be read without the others."""
