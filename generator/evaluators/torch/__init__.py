"""PyTorch, on the CPU or a GPU."""
