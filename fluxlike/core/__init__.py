"""What everything else stands on: layers, paths, the training pass and errors."""
