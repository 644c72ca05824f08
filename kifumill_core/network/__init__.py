"""The policy and value network: its weights, its ONNX form, and Chainer to run and train it."""
