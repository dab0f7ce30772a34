"""Tests that are written once, and run on each device with `tests/cpu` and `tests/gpu`."""
