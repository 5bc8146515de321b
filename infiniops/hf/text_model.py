"""A model that generates text, as the commands `generate` and `serve` are given it."""

from functools import partial

from ..config import QuantizationConfig
from .architecture.meta_model import read_meta_model
from .files import ModelFiles
from .files.adapter_files import find_adapters
from .loading.load_model import load
from .tokenizer import load_tokenizer


class TextModel:
    """Building it makes every check that needs no weights, and loads the tokenizer. `load` then gives the model.

    With no config, a float checkpoint gets `w8a8`. An adapter that comes with a tokenizer was trained with that one's
    chat template, so it takes the place of the model's.
    """

    def __init__(self, name: str, config: str | None, adapter: str | None) -> None:
        chosen = None if config is None else QuantizationConfig.load(config)
        self.name, self.files = name, ModelFiles(name)
        adapters = find_adapters(self.files, adapter, token=None).values()
        self.weightless = read_meta_model(self.files).model
        if not self.weightless.can_generate():
            raise ValueError(f"{name} is a {type(self.weightless).__name__}, which does not generate text")
        with_tokenizer = next((each for each in adapters if each.find("tokenizer.json")), self.files)
        self.tokenizer = load_tokenizer(with_tokenizer, self.weightless.config)
        default = None if self.files.settings.quantizes_weights else "w8a8"
        self.load = partial(load, name, chosen or default, revision=self.files.commit, adapter=adapter)
        """It takes the other keywords of `hf.load`, and can be pickled for another process."""
