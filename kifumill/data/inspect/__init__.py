"""`kifumill inspect`: what is in files of positions and games, and what is wrong with them."""
