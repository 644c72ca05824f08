"""Our own networks in our own kernels, in 16-bit integers."""
