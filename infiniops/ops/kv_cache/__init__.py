"""What the operators that read and write a KV cache share."""
