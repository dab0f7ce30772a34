"""Models and weights from PyTorch."""
