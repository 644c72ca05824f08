"""The rules of shogi and the network's view of a position, as compiled kernels."""
