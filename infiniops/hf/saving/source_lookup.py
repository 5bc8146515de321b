"""Finds the folder or the Hub commit that a model came from, if `hf.load` did not load it.

`transformers` records only the name that it was given: no subfolder, no working directory, and in some versions no
commit. So each place that the name could mean is checked against the model's tensors.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..architecture.meta_model import MetaModel
from ..files import ModelFiles
from ..files.hub import snapshots_folder

_DEPTH, _ROWS = 4, 64
_WEIGHTS = (".safetensors", ".bin", ".gguf")
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


class Source(NamedTuple):
    root: Path
    """A folder that the name means, or a commit's folder in the Hub's cache."""
    subfolder: Path
    repo: str | None

    def local_files(self) -> ModelFiles:
        return ModelFiles(self.root, subfolder=self.subfolder)

    def all_files(self) -> ModelFiles:
        """Unlike `local_files`, these fetch from the Hub what the cache lacks."""
        return (
            ModelFiles(self.repo, revision=self.root.name, subfolder=self.subfolder)
            if self.repo
            else self.local_files()
        )


def hub_commit(model: Any) -> str | None:
    """Return the commit that the model is known to come from."""
    if not model.name_or_path or Path(model.name_or_path).is_absolute():
        return None
    commit: str | None = getattr(model, "infiniops_commit", getattr(model.config, "_commit_hash", None))
    return commit


def find_sources(model: Any, meta: MetaModel, *, fetch: bool) -> list[Source]:
    """Return the places that the model may have come from.

    Args:
        fetch: whether to try the Hub if no place here has weights, as after loading with a `cache_dir`.
    """
    name, commit = model.name_or_path, hub_commit(model)
    if commit and hasattr(model, "infiniops_subfolder"):
        return [Source(snapshots_folder(name) / commit, Path(model.infiniops_subfolder), name)]
    places = [] if commit else list(_models_in(Path(name), None))
    if not Path(name).is_absolute():
        roots = sorted(snapshots_folder(name).glob(commit or "*"))
        places += [place for root in roots for place in _models_in(root, name)]
        if fetch and not places and (commit or not Path(name).is_dir()):
            files = ModelFiles(name, revision=commit)
            return [Source(files.folder, Path(), name)] if _matches(model, meta, files, _resembles) is not False else []
    verdicts = {place: _matches(model, meta, place.local_files(), _is_cast_of) for place in places}
    fitting = [place for place in places if verdicts[place]] or [place for place in places if verdicts[place] is None]
    if fitting or commit or Path(name).is_absolute():  # A commit or an absolute path is unambiguous.
        return fitting or places
    return [place for place in places if _matches(model, meta, place.local_files(), _resembles)]


def _models_in(root: Path, repo: str | None) -> Iterator[Source]:
    """Skip quantized models in subfolders: they were made from this one, so their float tensors would match too."""
    for config in (path for depth in range(_DEPTH) for path in sorted(root.glob("*/" * depth + "config.json"))):
        place = Source(root, config.parent.relative_to(root), repo)
        with suppress(OSError, ValueError, NotImplementedError):
            has_weights = any(path.suffix in _WEIGHTS for path in config.parent.iterdir())
            is_root = config.parent == root
            if (has_weights or (is_root and not repo)) and (
                is_root or not place.local_files().settings.quantizes_weights
            ):
                yield place


def _matches(model: Any, meta: MetaModel, files: ModelFiles, alike: Callable[[Tensor, Tensor], bool]) -> bool | None:
    """Compare the tensors outside the linear layers. Return None if the weights are unreadable but the sizes fit."""
    try:
        keys = files.settings.model_config
    except (ValueError, NotImplementedError):
        return None
    try:
        tensors = files.tensors()
    except (FileNotFoundError, ValueError):
        return (
            None if all(getattr(model.config, key, keys[key]) == keys[key] for key in _SIZES if key in keys) else False
        )
    own, same = dict(model.named_parameters(remove_duplicate=False)), []
    for key, stored in tensors.items():
        name, unconverted = meta.model_key(key)
        if unconverted and name in own and name.rpartition(".")[0] not in meta.linears and not own[name].is_meta:
            same.append(alike(*_sample_rows(own[name].detach(), stored)))
    return bool(same) and all(same)


def _sample_rows(own: Tensor, stored: Tensor) -> tuple[Tensor, Tensor]:
    """Sample the rows that both tensors have, because embeddings may have been resized."""
    own, stored = torch.atleast_1d(own, stored)
    count = min(len(own), len(stored))
    rows = slice(0, count, count // _ROWS + 1)
    return own[rows].cpu(), stored[rows]


def _is_cast_of(own: Tensor, stored: Tensor) -> bool:
    return any(torch.equal(stored.to(via).to(own.dtype), own) for via in (own.dtype, torch.bfloat16, torch.float16))


def _resembles(own: Tensor, stored: Tensor) -> bool:
    """Fine-tuning leaves a matrix near its old values, unlike another model's. A vector may move any distance."""
    return own.shape == stored.shape and (
        own.ndim == 1 or bool(own.float().dist(stored.float()) <= stored.float().norm())
    )
