"""The settings of the whole model. `arguments` and `model_config` have the two tables."""
