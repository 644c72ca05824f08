"""Gumbel and PUCT tree search, as compiled kernels."""
