"""The operators: each file holds one's signature, checks, operands and registration."""
