"""Batches, and their way to the devices."""
