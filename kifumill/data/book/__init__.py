"""`kifumill book`: growing an opening book by search, and backing its scores up by minimax."""
