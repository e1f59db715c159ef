"""Follows the advice of every refusal that names a flag."""
