"""Megatron's names: `args`, Megatron-Bridge's model config, and megatron-core's tensors."""
