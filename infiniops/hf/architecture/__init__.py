"""What a `transformers` architecture tells without its weights: its class, its tensors and its linear layers."""
