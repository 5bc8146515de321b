"""A model's files, in a folder or on the Hugging Face Hub."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import cached_file

from ..checkpoints import read_json, read_settings


class ModelFiles:
    def __init__(self, name_or_path: str | os.PathLike[str]) -> None:
        self.source = os.path.expanduser(name_or_path)  # noqa: PTH111 (a Path would mangle a name on the Hub)
        self.folder = Path(self.source).absolute() if Path(self.source).is_dir() else None
        if self.folder and not self.find("config.json"):
            raise FileNotFoundError(f"the folder {self.source} is not a model: it has no config.json")
        if not self.folder:
            try:
                cached_file(self.source, "config.json")
            except (OSError, ValueError) as error:
                raise FileNotFoundError(
                    f"the model {self.source!r} is not a folder here, and could not be fetched from the Hugging Face "
                    "Hub (check its name, your access to it and the network)"
                ) from error

    def find(self, name: str) -> Path | None:
        if self.folder:
            return self.folder / name if (self.folder / name).is_file() else None
        found = cached_file(
            self.source,
            name,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        return None if found is None else Path(found)

    def tensors(self, base_name: str) -> dict[str, Tensor]:
        """All of them, memory-mapped: from the one file of weights, or the shards that its index lists."""
        for name in dict.fromkeys(["model.safetensors", f"{base_name}.safetensors"]):
            if path := self.find(name):
                return self._map(path)
            if path := self.find(f"{name}.index.json"):
                return self._map_shards(path)
        raise FileNotFoundError(f"{self.source} has no {name} and no index of shards; only safetensors are read")

    def _map_shards(self, index: Path) -> dict[str, Tensor]:
        places = _read_index(index)
        tensors: dict[str, Tensor] = {}
        for shard in sorted(set(places.values())):
            if not (path := self.find(shard)):
                raise FileNotFoundError(f"{self.source} lacks {shard}, which {index.name} lists")
            tensors |= {name: tensor for name, tensor in self._map(path).items() if places.get(name, shard) == shard}
        for name in sorted(places.keys() - tensors.keys()):
            raise ValueError(f"{self.source}: {name} is missing from {places[name]}, where {index.name} lists it")
        return tensors

    def _map(self, path: Path) -> dict[str, Tensor]:
        try:
            with safe_open(path, framework="pt") as file:
                return {name: file.get_tensor(name) for name in file.offset_keys()}
        except SafetensorError as error:
            raise ValueError(
                f"cannot read the model {self.source}: {path.name} is cut off or damaged ({error})"
            ) from None


def weight_files(folder: Path) -> Iterator[str]:
    """Those of the checkpoint in a folder, if it has one, even if we cannot load it."""
    stems = ["model"]
    with suppress(FileNotFoundError, ValueError, NotImplementedError):
        find = ModelFiles(folder).find
        stems.append("gptq_model-.*")
        stems.append(re.escape(read_settings(str(folder), find).base_name))
    for path in folder.iterdir():
        if found := re.fullmatch(rf"(?:{'|'.join(stems)})\.safetensors(\.index\.json)?", path.name):
            yield from (path.name, *(_read_index(path).values() if found[1] else ()))


def _read_index(path: Path) -> dict[str, str]:
    """The shard that holds each tensor."""
    places = read_json(path).get("weight_map")
    if not isinstance(places, dict):
        raise ValueError(f"{path} has no weight_map")
    for shard in places.values():
        if not isinstance(shard, str) or Path(shard).name != shard or not shard.endswith(".safetensors"):
            raise ValueError(f"{path} lists {shard!r}, which is not a safetensors file beside it")
    return places
