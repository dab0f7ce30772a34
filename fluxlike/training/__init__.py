"""Optimiser steps, data, and the compiled training loop."""
