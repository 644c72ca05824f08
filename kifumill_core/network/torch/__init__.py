"""An ONNX graph in PyTorch."""
