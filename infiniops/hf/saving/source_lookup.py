"""Where a model came from, if `hf.load` did not load it.

`transformers` notes only the name that it was given: no subfolder, no working directory, and in some versions no
commit. So each place that the name could mean is checked against the model's tensors.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..architecture.meta_model import MetaModel
from ..files.hub import snapshots_folder
from ..files.model_files import ModelFiles

_DEPTH, _ROWS = 4, 64
_WEIGHTS = (".safetensors", ".bin", ".gguf")
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


class Origin(NamedTuple):
    root: Path
    """A folder that the name means, or a commit's folder in the Hub's cache."""
    subfolder: Path
    repo: str | None

    def at_hand(self) -> ModelFiles:
        return ModelFiles(self.root, subfolder=self.subfolder)

    def whole(self) -> ModelFiles:
        """With the files that the cache lacks."""
        return ModelFiles(self.repo, revision=self.root.name, subfolder=self.subfolder) if self.repo else self.at_hand()


def hub_commit(model: Any) -> str | None:
    """The commit that the model is known to come from."""
    if not model.name_or_path or Path(model.name_or_path).is_absolute():
        return None
    commit: str | None = getattr(model, "infiniops_commit", getattr(model.config, "_commit_hash", None))
    return commit


def find_origins(model: Any, meta: MetaModel, *, fetch: bool) -> list[Origin]:
    """The places that the model may have come from.

    Args:
        fetch: whether to try the Hub if no place here has weights, as after loading with a `cache_dir`.
    """
    name, commit = model.name_or_path, hub_commit(model)
    if commit and hasattr(model, "infiniops_subfolder"):
        return [Origin(snapshots_folder(name) / commit, Path(model.infiniops_subfolder), name)]
    places = [] if commit else list(_models_in(Path(name), None))
    if not Path(name).is_absolute():
        roots = sorted(snapshots_folder(name).glob(commit or "*"))
        places += [place for root in roots for place in _models_in(root, name)]
        if fetch and not places and (commit or not Path(name).is_dir()):
            files = ModelFiles(name, revision=commit)
            return [Origin(files.folder, Path(), name)] if _fits(model, meta, files, _resembles) is not False else []
    verdicts = {place: _fits(model, meta, place.at_hand(), _is_cast_of) for place in places}
    fitting = [place for place in places if verdicts[place]] or [place for place in places if verdicts[place] is None]
    if fitting or commit or Path(name).is_absolute():  # Those mean one thing, however the model has changed since.
        return fitting or places
    return [place for place in places if _fits(model, meta, place.at_hand(), _resembles)]


def _models_in(root: Path, repo: str | None) -> Iterator[Origin]:
    """Not the quantized ones in subfolders: they are made of the model, and have its floating-point tensors."""
    for config in (path for depth in range(_DEPTH) for path in sorted(root.glob("*/" * depth + "config.json"))):
        place = Origin(root, config.parent.relative_to(root), repo)
        with suppress(OSError, ValueError, NotImplementedError):
            has_weights = any(path.suffix in _WEIGHTS for path in config.parent.iterdir())
            is_root = config.parent == root
            if (has_weights or (is_root and not repo)) and (is_root or not place.at_hand().settings.quantizes_weights):
                yield place


def _fits(model: Any, meta: MetaModel, files: ModelFiles, alike: Callable[[Tensor, Tensor], bool]) -> bool | None:
    """By the tensors that quantizing leaves. None if we do not read its weights, and its sizes are the model's."""
    try:
        keys = files.settings.model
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
        name, as_it_is = meta.place(key)
        if as_it_is and name in own and name.rpartition(".")[0] not in meta.linears and not own[name].is_meta:
            same.append(alike(*_some_rows(own[name].detach(), stored)))
    return bool(same) and all(same)


def _some_rows(own: Tensor, stored: Tensor) -> tuple[Tensor, Tensor]:
    """Of those that both have, as embeddings may have been resized."""
    own, stored = torch.atleast_1d(own, stored)
    count = min(len(own), len(stored))
    rows = slice(0, count, count // _ROWS + 1)
    return own[rows].cpu(), stored[rows]


def _is_cast_of(own: Tensor, stored: Tensor) -> bool:
    return any(torch.equal(stored.to(via).to(own.dtype), own) for via in (own.dtype, torch.bfloat16, torch.float16))


def _resembles(own: Tensor, stored: Tensor) -> bool:
    """Fine-tuning leaves a matrix near where it was, and another model's is far. A bias may move any distance."""
    return own.shape == stored.shape and (
        own.ndim == 1 or bool(own.float().dist(stored.float()) <= stored.float().norm())
    )
