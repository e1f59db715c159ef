"""Megatron-LM and Megatron-Bridge: torch_dist, zarr, and a file for each rank.

Every kind is read into, and written from, one set of assembled tensors with megatron-core's names
(`dialects/megatron/names.py`), so the mapping to the neutral model is declared once.
"""
