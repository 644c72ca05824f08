"""The benchmarks behind `kifumill bench`."""
