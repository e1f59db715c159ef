"""The classes that only Megatron-Bridge has. `provider` describes one, and `provided` uses that."""
