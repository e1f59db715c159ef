"""NeMo's names: Megatron's tensors, with a config that says which of NeMo's classes to build."""
