"""What we know of each model family: whether our token loop serves it, its fused forward pass, and how it shards.

To add a family, describe it in a file of `families/`, and list it in `registry.py`.
"""
