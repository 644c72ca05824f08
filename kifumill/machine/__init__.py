"""Preparing and examining a machine: `kifumill setup` and `kifumill doctor`."""
