"""Models in from PyTorch, and out to ONNX."""
