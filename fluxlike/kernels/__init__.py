"""Tuned array functions, each beside the plain form that it must agree with.

A kernel picks its path by the platform that it is compiled for. That choice is made when a
program is lowered, so each one is wrapped in `jit`, also for eager calls.
"""
