"""Names and settings that several dialects share, since one framework took them from another."""
