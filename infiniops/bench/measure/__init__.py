"""Measuring time: CUDA graph replays, a cold L2 cache, and the memory floor."""
