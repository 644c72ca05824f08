"""The commands under `kifumill bench`."""
