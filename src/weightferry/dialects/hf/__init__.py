"""Hugging Face's names: the keys of `config.json` and the tensors of each transformers class."""
