"""The operators. Each file has the signature, checks, operands and registration of one operator or a close pair."""
