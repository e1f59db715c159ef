"""Cerebras Model Zoo: one `.mdl` file with a params YAML, from release 1.9 to 2.10."""
