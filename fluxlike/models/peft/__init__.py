"""Adapters in the files of Hugging Face's peft, which is not needed to read or write them."""
