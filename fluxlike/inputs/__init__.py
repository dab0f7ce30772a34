"""What users hand over: checking arguments, and turning data, masks and labels into arrays."""
