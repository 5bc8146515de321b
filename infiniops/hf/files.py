"""A model's files, in a folder or on the Hugging Face Hub."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import cached_file

from ..checkpoints import Settings, read_json, read_settings
from ..paths import expand_path

_LFS_POINTER = b"version https://git-lfs"


class ModelFiles:
    def __init__(self, name_or_path: str | os.PathLike[str]) -> None:
        self.source = expand_path("the model's name or folder", name_or_path)
        if Path(self.source).is_file():
            raise FileNotFoundError(f"{self.source} is a file; a model is a folder with a config.json and safetensors")
        self.folder = Path(self.source).absolute() if Path(self.source).is_dir() else None
        if self.folder and not self.find("config.json"):
            raise FileNotFoundError(f"the folder {self.source} is not a model: it has no config.json")
        if not self.folder:
            try:
                cached_file(self.source, "config.json")
            except Exception as error:
                raise FileNotFoundError(
                    f"the model {self.source!r} is not a folder here, and could not be fetched from the Hugging Face "
                    "Hub (check its name, your access to it and the network)"
                ) from error

    @cached_property
    def settings(self) -> Settings:
        return read_settings(self.source, self.find)

    def find(self, name: str) -> Path | None:
        if self.folder:
            return self.folder / name if (self.folder / name).is_file() else None
        try:
            found = cached_file(
                self.source,
                name,
                _raise_exceptions_for_missing_entries=False,
                _raise_exceptions_for_connection_errors=False,  # Offline, most names were never asked for.
            )
        except Exception as error:  # A download that breaks off raises the HTTP client's own types.
            raise OSError(f"cannot fetch {name} of {self.source}: {type(error).__name__}: {error}") from error
        return None if found is None else Path(found)

    def tensors(self) -> dict[str, Tensor]:
        """All of them, memory-mapped: from the one file of weights, or the shards that its index lists."""
        for name in dict.fromkeys(["model.safetensors", f"{self.settings.base_name}.safetensors"]):
            if path := self.find(name):
                return self._map(path)
            if path := self.find(f"{name}.index.json"):
                return self._map_shards(path)
        raise self._lacks(f"{name} or an index of shards; only safetensors are read")

    def _lacks(self, what: str) -> FileNotFoundError:
        unreachable = "" if self.folder else ", or the Hugging Face Hub cannot be reached for,"
        return FileNotFoundError(f"{self.source} lacks{unreachable} {what}")

    def _map_shards(self, index: Path) -> dict[str, Tensor]:
        places = _read_index(index)
        tensors: dict[str, Tensor] = {}
        for shard in sorted(set(places.values())):
            if not (path := self.find(shard)):
                raise self._lacks(f"{shard}, which {index.name} lists")
            tensors |= {name: tensor for name, tensor in self._map(path).items() if places.get(name, shard) == shard}
        for name in sorted(places.keys() - tensors.keys()):
            raise ValueError(f"{self.source}: {name} is missing from {places[name]}, where {index.name} lists it")
        return tensors

    def _map(self, path: Path) -> dict[str, Tensor]:
        try:
            with safe_open(path, framework="pt") as file:
                return {name: file.get_tensor(name) for name in file.offset_keys()}
        except SafetensorError as error:
            with path.open("rb") as start:
                pointer = start.read(len(_LFS_POINTER)) == _LFS_POINTER
            fault = "only a pointer: run `git lfs pull`" if pointer else f"cut off or damaged ({error})"
            raise ValueError(f"cannot read the model {self.source}: {path.name} is {fault}") from None


def weight_files(folder: Path) -> Iterator[str]:
    """Those of the checkpoint in a folder, if it has one, even if we cannot load it."""
    stems = ["model"]
    with suppress(FileNotFoundError, ValueError, NotImplementedError):
        files = ModelFiles(folder)
        stems.append("gptq_model-.*")
        stems.append(re.escape(files.settings.base_name))
    for path in folder.iterdir():
        if found := re.fullmatch(rf"(?:{'|'.join(stems)})\.safetensors(\.index\.json)?", path.name):
            yield from (path.name, *(_read_index(path).values() if found[1] else ()))


def holds_float_model(folder: Path) -> bool:
    """Settings that we refuse are those of a quantized one."""
    with suppress(FileNotFoundError, ValueError, NotImplementedError):
        return folder.is_dir() and not ModelFiles(folder).settings.quantizes_weights and any(weight_files(folder))
    return False


def _read_index(path: Path) -> dict[str, str]:
    """The shard that holds each tensor."""
    places = read_json(path).get("weight_map")
    if not isinstance(places, dict):
        raise ValueError(f"{path} has no weight_map")
    for shard in places.values():
        if not isinstance(shard, str) or Path(shard).name != shard or not shard.endswith(".safetensors"):
            raise ValueError(f"{path} lists {shard!r}, which is not a safetensors file beside it")
    return places
