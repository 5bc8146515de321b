"""`hf.save`: `save_model` writes the checkpoint, and the other modules check it and find the files that go with it.

`save_pretrained` gives it the signature of `transformers`' method.
"""
