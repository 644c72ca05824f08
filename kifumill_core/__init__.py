"""What the worker and the trainer share. Not a public interface: use `kifumill`."""
