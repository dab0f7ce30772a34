"""Reading a model's arrays, and making changed copies of it."""
