"""Tensor and expert parallelism: a layer's shards, and the all-reduce of their results."""
