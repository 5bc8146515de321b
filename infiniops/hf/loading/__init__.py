"""`hf.load`: `cpu_model` builds the model around a memory-mapped checkpoint, and `load_model` moves its layers."""
