"""The model families: the fused forward pass of each, and how it shards."""
