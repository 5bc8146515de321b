"""Decode attention and the KV cache."""
