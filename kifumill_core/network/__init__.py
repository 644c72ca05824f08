"""The network without a framework: its weights, its ONNX form, and checks on a model."""
