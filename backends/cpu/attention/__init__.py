"""Attention over a paged KV cache: a token at a time for decoding, and by tiles for prompts."""
