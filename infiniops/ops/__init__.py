"""The operators: a file holds one operator's, or a close pair's, signature, checks, operands and registration."""
