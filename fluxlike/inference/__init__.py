"""Running a model in test mode."""
