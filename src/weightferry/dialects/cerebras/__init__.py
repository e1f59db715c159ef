"""The Cerebras Model Zoo's names, from release 1.9 to 2.10."""
