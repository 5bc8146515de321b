"""The files of a model whose weights `from_pretrained` has already found."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from huggingface_hub import get_cached_repo_tree, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import CachedRepoTreeNotFoundError, RemoteEntryNotFoundError
from torch import Tensor

from ...checkpoints.stored_layer import is_quantized_part
from ...config import SETTINGS_FILES
from ...utils.settings_file import read_json_object
from ..errors import summarize_error
from .model_files import ModelFiles
from .tokenizer_files import is_preprocessor_file


class ResolvedFiles(ModelFiles):
    """A quantizer is told only the paths of the weights, so the folder and the commit are read from those."""

    def __init__(self, name: str | Path, weights: Sequence[str]) -> None:
        self._weights = [Path(path).absolute() for path in weights]
        folder = self._weights[0].parent
        root = Path(name).absolute() if Path(name).is_dir() else _snapshot_of(folder)
        for path in self._weights:
            if path.suffix != ".safetensors":
                raise FileNotFoundError(f"{name} has its weights in {path.name}; only safetensors are read")
            if path.parent != folder or not path.is_relative_to(root) or ".." in path.relative_to(root).parts:
                raise ValueError(f"{name}'s index lists {path}, which is not a safetensors file beside it")
        super().__init__(root, subfolder=folder.relative_to(root))
        self.source = str(name)
        if not Path(name).is_dir():
            self.commit = root.name
            self._fetch_settings(cache=root.parents[2])
        self.refuse_adapter()
        if generation := self.find("generation_config.json"):  # `transformers` treats a damaged one as absent.
            read_json_object(generation)

    def tensors(self) -> dict[str, Tensor]:
        """`transformers` takes a tensor from the last shard that has it, whichever the index lists."""
        tensors: dict[str, Tensor] = {}
        for path in self._weights:
            for key, tensor in self._mmap(path).items():
                if key in tensors and not _are_identical(tensors[key], tensor):
                    raise ValueError(f"{self.source}: {path.name} and another shard hold different values of {key}")
                tensors[key] = tensor
        return tensors

    def preprocessor_files(
        self, wanted: Callable[[str], bool] = is_preprocessor_file, *, complete: bool = True
    ) -> dict[str, Path]:
        if self.commit and complete:
            raise OSError(f"the cache holds only the files of {self.source} that transformers has fetched")
        return super().preprocessor_files(wanted, complete=complete)

    def _fetch_settings(self, cache: Path) -> None:
        """`transformers` does not fetch the settings files of GPTQ, AWQ and ModelOpt, which say what codes mean.

        A failure is an error even if config.json has settings, because GPTQ's format may be named only in such a file.
        """
        if not any(is_quantized_part(key.rpartition(".")[2], tensor) for key, tensor in self.tensors().items()):
            return
        inline = read_json_object(self.folder / "config.json").get("quantization_config")
        if isinstance(inline, dict) and inline.get("quant_method") == "compressed-tensors":  # It has no such files.
            return
        names = [Path(self.subfolder, each).as_posix() for each in SETTINGS_FILES]
        with suppress(CachedRepoTreeNotFoundError):
            listed = {file.path for file in get_cached_repo_tree(self.source, revision=self.commit, cache_dir=cache)}
            names = [name for name in names if name in listed]
        for name in names:
            if try_to_load_from_cache(self.source, name, cache, self.commit) is not None:
                continue
            try:
                hf_hub_download(self.source, name, revision=self.commit, cache_dir=cache)
            except RemoteEntryNotFoundError:
                continue
            except Exception as error:  # A download that breaks off raises the HTTP client's own types.
                raise OSError(
                    f"cannot tell whether {self.source} has a {name}, which would say how to read its weights. "
                    "from_pretrained does not pass token= on, so for a private model set HF_TOKEN or use "
                    f"infiniops.hf.load. If it has no such file, you can load the folder {self.folder}. The cause: "
                    f"{summarize_error(error)}"
                ) from error


def _snapshot_of(folder: Path) -> Path:
    """Return the commit's folder in the Hub's cache, which is models--NAME/snapshots/COMMIT."""
    for each in (folder, *folder.parents):
        if each.parent.name == "snapshots" and each.parent.parent.name.startswith("models--"):
            return each
    raise FileNotFoundError(f"{folder} is neither the model's folder nor in the Hugging Face Hub's cache")


def _are_identical(first: Tensor, second: Tensor) -> bool:
    same_form = (first.dtype, first.shape) == (second.dtype, second.shape)
    return same_form and torch.equal(first.flatten().view(torch.uint8), second.flatten().view(torch.uint8))
