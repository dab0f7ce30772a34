"""Running a program of ATen operators, which are PyTorch's, in JAX. Nothing here needs PyTorch."""
