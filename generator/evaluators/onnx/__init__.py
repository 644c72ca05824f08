"""ONNX Runtime: on the CPU in fp32 or int8, and on a GPU through CUDA or TensorRT."""
