"""Watching a run: its state with warnings, its history, TensorBoard and Prometheus."""
