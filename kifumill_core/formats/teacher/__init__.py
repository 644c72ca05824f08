"""The binary files of teacher positions and games."""
