"""The state of AdamW as these trainers save it, and as transformers' Trainer resumes from it."""
