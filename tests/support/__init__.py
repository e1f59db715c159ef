"""What the tests share: tiny models, the sample checkpoints, and ways to compare."""
