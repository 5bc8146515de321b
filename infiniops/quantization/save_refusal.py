"""What `save_pretrained` does where nothing can write our layers. It needs no `transformers`."""

from typing import NoReturn


def refuse_to_save(*args: object, **kwargs: object) -> NoReturn:
    """The method itself would write a folder that cannot be loaded. Pickled models refer to this function by name."""
    raise NotImplementedError("save_pretrained cannot write quantized layers: use infiniops.hf.save(model, folder)")
