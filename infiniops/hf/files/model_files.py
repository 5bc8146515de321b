"""Finds and reads a model's settings, weights and tokenizer files, in a folder or on the Hugging Face Hub."""

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...config import CheckpointSettings, QuantizationConfig, read_checkpoint_settings
from ...utils.paths import expand_path
from ...utils.settings_file import read_json_object
from .atomic_write import roll_back_killed_saves
from .hub import Snapshot
from .tokenizer_files import PREPROCESSOR_FOLDERS, is_preprocessor_file

WEIGHTS_KEY = "transformers_weights"
"""The key in config.json that names a weights file to read in place of model.safetensors."""

ADAPTER_CONFIG = "adapter_config.json"
_LFS_POINTER = b"version https://git-lfs"


class ModelFiles:
    """Files on the Hub all come from one commit. This object holds the access token, so no model may keep it."""

    role = "model"
    """What the files are called in messages."""

    def __init__(
        self,
        name_or_path: str | os.PathLike[str],
        *,
        revision: str | None = None,
        subfolder: str | os.PathLike[str] | None = None,
        token: str | bool | None = None,
    ) -> None:
        self.source = expand_path(f"the {self.role}'s name or folder", name_or_path)
        self.subfolder = _check_subfolder(subfolder)
        if not isinstance(revision, str | None):
            raise TypeError(f"revision must be a string, got {type(revision).__name__}")
        if not isinstance(token, str | bool | None):
            raise TypeError(f"token must be a string or a bool, got {type(token).__name__}")
        if Path(self.source).is_file():
            raise FileNotFoundError(
                f"{self.source} is a file; a model is a folder with a config and safetensors, as is an adapter"
            )
        is_folder = Path(self.source).is_dir()
        self._hub = None if is_folder else Snapshot(self.source, revision, self.subfolder, token, self.role)
        if revision is not None and not self._hub:
            raise ValueError(
                f"{self.source} is a folder, which has no revision {revision!r}: only a model on the Hub has"
            )
        self.commit = self._hub.commit if self._hub else None
        self.folder = self._hub.folder if self._hub else Path(self.source, self.subfolder).absolute()
        self.check_contents()

    def check_contents(self) -> None:
        if not self._hub and not self.find("config.json"):
            roll_back_killed_saves(self.folder)
        if not self.find("config.json"):
            self.refuse_adapter()
            place = f"{self.source}/{self.subfolder}" if self.subfolder else self.source
            raise FileNotFoundError(f"{'the folder ' * (not self._hub)}{place} is not a model: it has no config.json")

    @cached_property
    def settings(self) -> CheckpointSettings:
        return read_checkpoint_settings(self.source, self.find)

    @cached_property
    def quantization_config(self) -> QuantizationConfig | None:
        """None if the checkpoint has no quantization settings."""
        return QuantizationConfig.from_checkpoint(self.settings)

    def find(self, name: str) -> Path | None:
        """Return None only if the model has no such file. One that cannot be fetched is an error."""
        if self._hub:
            return self._hub.find(name)
        path = self.folder / name
        if path.is_symlink() and not path.exists():
            raise OSError(f"{path} is a link to {path.readlink()}, which is missing")
        return path if path.is_file() else None

    def refuse_adapter(self) -> None:
        """`transformers` applies an adapter that lies beside a model, so the weights alone would be another model."""
        if not self.find(ADAPTER_CONFIG):
            return
        remedy = "give it as adapter= to hf.load, or as --adapter to generate or serve, beside its base model"
        if self.find("config.json"):
            place = "a downloaded copy" if self._hub else self.folder
            remedy += f". To load the model without it, move {ADAPTER_CONFIG} out of {place}"
        raise NotImplementedError(
            f"{self.source} holds a PEFT adapter ({ADAPTER_CONFIG}), which is applied only on request. To use it, "
            f"{remedy}"
        )

    def preprocessor_files(
        self, wanted: Callable[[str], bool] = is_preprocessor_file, *, complete: bool = True
    ) -> dict[str, Path]:
        """Return the files of the tokenizer, the processors and the chat templates.

        Args:
            wanted: whether a file is one to fetch, by its name.
            complete: if False, the cached files suffice when the Hub cannot be reached for the file list.
        """
        names = self._hub.names if self._hub else None
        if names is None and self._hub and complete:
            raise OSError(
                f"the Hugging Face Hub cannot be reached for the list of {self.source}'s files; to do with those in "
                f"the cache, load the folder {self.folder}"
            )
        if names is None:
            paths = (path for parent in (".", *PREPROCESSOR_FOLDERS) for path in (self.folder / parent).glob("*"))
            names = [path.relative_to(self.folder).as_posix() for path in paths]
        return {name: path for name in sorted(filter(wanted, names)) if (path := self.find(name))}

    def tensors(self) -> dict[str, Tensor]:
        """Memory-map all tensors, from the single weights file or from the shards that its index lists."""
        usual = dict.fromkeys(["model.safetensors", f"{self.settings.weights_name}.safetensors"])
        named = str(self.settings.model_config.get(WEIGHTS_KEY) or "").removesuffix(".index.json")
        if named and not _is_safetensors(named):
            raise ValueError(f"{self.source}: config.json's {WEIGHTS_KEY}, {named!r}, is not safetensors beside it")
        for name in [named] if named else usual:
            if path := self.find(name):
                return self._mmap(path)
            if path := self.find(f"{name}.index.json"):
                return self._mmap_shards(path)
        raise self._missing_file(f"{name} or an index of shards; only safetensors are read")

    def _missing_file(self, what: str) -> FileNotFoundError:
        unreachable = ", or the Hugging Face Hub cannot be reached for," * bool(self._hub and self._hub.names is None)
        return FileNotFoundError(f"{self.source} lacks{unreachable} {what}")

    def _mmap_shards(self, index: Path) -> dict[str, Tensor]:
        weight_map = read_index(index)
        tensors: dict[str, Tensor] = {}
        for shard in sorted(set(weight_map.values())):
            if not (path := self.find(shard)):
                raise self._missing_file(f"{shard}, which {index.name} lists")
            tensors |= {
                name: tensor for name, tensor in self._mmap(path).items() if weight_map.get(name, shard) == shard
            }
        for name in sorted(weight_map.keys() - tensors.keys()):
            raise ValueError(f"{self.source}: {name} is missing from {weight_map[name]}, where {index.name} lists it")
        return tensors

    def _mmap(self, path: Path) -> dict[str, Tensor]:
        try:
            with safe_open(path, framework="pt") as file:
                return {name: file.get_tensor(name) for name in file.offset_keys()}
        except SafetensorError as error:
            with path.open("rb") as start:
                pointer = start.read(len(_LFS_POINTER)) == _LFS_POINTER
            fault = "only a pointer: run `git lfs pull`" if pointer else f"cut off or damaged ({error})"
            raise ValueError(f"cannot read the {self.role} {self.source}: {path.name} is {fault}") from None


def _check_subfolder(subfolder: str | os.PathLike[str] | None) -> str:
    if not isinstance(subfolder, str | os.PathLike | None):
        raise TypeError(f"subfolder must be a string or a path, got {type(subfolder).__name__}")
    path = Path(subfolder or "")
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"subfolder must be a path inside the model, got {str(path)!r}")
    return "/".join(path.parts)


def _is_safetensors(name: object) -> bool:
    """Whether it names a safetensors file in the model's own folder."""
    return isinstance(name, str) and Path(name).name == name and name.endswith(".safetensors")


def read_index(path: Path) -> dict[str, str]:
    """Return the shard that holds each tensor."""
    weight_map = read_json_object(path).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError(f"{path} has no weight_map")
    for shard in weight_map.values():
        if not _is_safetensors(shard):
            raise ValueError(f"{path} lists {shard!r}, which is not a safetensors file beside it")
    return weight_map
