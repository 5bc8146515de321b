"""Finds the files of PEFT adapters, in folders or on the Hugging Face Hub."""

import os
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from ...utils.settings_file import read_json_object
from ..errors import errors_from_reading
from .model_files import ADAPTER_CONFIG, ModelFiles

Adapters = str | os.PathLike[str] | Mapping[str, str | os.PathLike[str]]
"""One adapter's folder or name on the Hub, or several of those by the names that they get in the model."""

_WEIGHTS = "adapter_model.safetensors"


class AdapterFiles(ModelFiles):
    """The files are fetched and checked at once, so that a bad adapter fails before the model's weights load."""

    role = "adapter"

    def check_contents(self) -> None:
        if find_spec("peft") is None:
            raise ModuleNotFoundError(
                "adapters need the `lora` extra: run `pip install '.[hf,lora]'` in the InfiniOps checkout", name="peft"
            )
        from peft import LoraConfig

        if not (path := self.find(ADAPTER_CONFIG)):
            raise FileNotFoundError(f"{self.source} is not a PEFT adapter: it has no {ADAPTER_CONFIG}")
        if (kind := read_json_object(path).get("peft_type")) != "LORA":
            raise NotImplementedError(f"{self.source} is an adapter of the peft_type {kind!r}; only LORA is supported")
        with errors_from_reading(str(path)):
            self.config: Any = LoraConfig.from_pretrained(str(self.folder))
        if not (weights := self.find(_WEIGHTS)):
            raise self._missing_file(f"{_WEIGHTS}; only safetensors are read")
        self.tensor_names = list(self._mmap(weights))


def find_adapters(model: ModelFiles, adapters: Adapters | None, token: str | bool | None) -> dict[str, AdapterFiles]:
    """Return the adapters by name. One that lies beside the model must be among them, so that none is overlooked."""
    sources = {} if adapters is None else adapters if isinstance(adapters, Mapping) else {"default": adapters}
    for name in sources:
        if not isinstance(name, str) or not name or "." in name:
            raise ValueError(f"an adapter's name must be a string with no dot, and not empty; got {name!r}")
    found = {name: AdapterFiles(source, token=token) for name, source in sources.items()}
    if not any(each.folder.samefile(model.folder) for each in found.values()):
        model.refuse_adapter()
    return found
