"""Other programs' files of positions and games, each with its reader and its writer."""
