"""The binary files of teacher positions and games. Commands find a format in `table.py`."""
