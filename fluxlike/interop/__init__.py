"""Models in from PyTorch and Flux, and out to ONNX."""
