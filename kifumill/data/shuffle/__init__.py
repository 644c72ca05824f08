"""`kifumill shuffle`: a uniform shuffle of files far larger than memory."""
