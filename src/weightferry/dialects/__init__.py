"""The dialects: what each ecosystem calls a model's tensors and settings. They read no files."""
