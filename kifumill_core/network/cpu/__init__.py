"""A network's layers as compiled kernels, for learning and for play on a CPU."""
