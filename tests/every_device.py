"""Checks that are written once, and run on each device by `tests/cpu` and `tests/gpu`."""
