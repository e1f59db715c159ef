"""Hugging Face: `config.json` beside safetensors or `pytorch_model.bin`."""
