"""Training: the step, `Trainer` with its loop and callbacks, `trainstep` and `sweep`."""
