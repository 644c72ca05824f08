"""The network in Chainer, on NumPy or CuPy."""
