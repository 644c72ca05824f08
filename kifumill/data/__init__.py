"""Moving data in and out of a run: `kifumill export` and `kifumill import`."""
