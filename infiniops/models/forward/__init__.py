"""A forward pass over paged KV caches: its batch, its caches, and the two ways to run it."""
