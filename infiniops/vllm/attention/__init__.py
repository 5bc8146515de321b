"""Attention backends for vLLM, and the choice between them and its own."""
