"""One file format each, to lazy tensors and back. Knows nothing of models."""
