"""Running a function over a model in a mode, and carrying its effects through JAX's transforms."""
