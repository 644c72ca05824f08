"""A network as an ONNX file: writing one, checking one, and reading it back as steps or weights."""
