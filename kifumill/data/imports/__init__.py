"""The parts of `kifumill import`. `importing.py` puts them together."""
