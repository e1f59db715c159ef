"""Evidence about models: whether two are the same, whether one works, and which slip spoilt it."""
