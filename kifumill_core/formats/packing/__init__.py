"""Finding a user's files, and taking them out of archives and compression."""
