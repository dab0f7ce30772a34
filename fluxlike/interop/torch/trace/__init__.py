"""From a PyTorch module to a program of ATen operators. Only `entry` loads without PyTorch."""
