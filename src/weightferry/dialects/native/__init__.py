"""The names in Meta's Llama code, which Mistral and torchtitan took over. They are only read."""
