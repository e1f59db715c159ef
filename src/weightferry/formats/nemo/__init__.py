"""NeMo: Megatron's weights under a prefix, and a context that says which classes to build."""
