"""Whole jobs, from building a model to its predictions, each in a new process."""
