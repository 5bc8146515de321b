"""Whole models on a CPU, beside llama.cpp. Both run the same shapes, with random weights."""
