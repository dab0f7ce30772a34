"""Turning Python into programs, and knowing when a program still stands for it."""
