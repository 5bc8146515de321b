"""The fused operators that make one pass over their rows."""
