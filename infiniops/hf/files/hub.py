"""One commit of a model on the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from glob import escape
from pathlib import Path, PurePosixPath
from textwrap import shorten
from typing import Any

from huggingface_hub import constants, get_cached_repo_tree, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import CachedRepoTreeNotFoundError
from huggingface_hub.utils.tqdm import tqdm

_NEVER_PRESUMED_ABSENT = ("config.json", "generation_config.json", "chat_template.jinja")
"""Without one of the last two, a model gives other text and no error. `transformers` caches their absence too."""


class Snapshot:
    """The commit's list of files says which exist, so that no failed download is taken for an absent file."""

    def __init__(self, repo: str, revision: str | None, subfolder: str, token: str | bool | None) -> None:
        self._repo, self._subfolder, self._token = repo, PurePosixPath(subfolder), token
        config = escape(str(self._subfolder / "config.json"))
        try:  # This resolves the revision and caches the list. Without the Hub, it gives the commit in the cache.
            root = snapshot_download(repo, revision=revision, allow_patterns=config, token=token, tqdm_class=_Silent)
        except Exception as error:
            raise FileNotFoundError(
                f"the model {repo!r} is not a folder here, and could not be fetched from the Hugging Face Hub "
                f"(check its name and revision, your access to it and the network): {_summary(error)}"
            ) from error
        self.folder, self.commit = Path(root, subfolder), Path(root).name
        self.names = self._list()
        """None if the Hub cannot be reached, and the files in the cache came there without their list."""

    def find(self, name: str) -> Path | None:
        path = str(self._subfolder / name)
        if self.names is None:
            cached = try_to_load_from_cache(self._repo, path, revision=self.commit)
            if cached is None and name in _NEVER_PRESUMED_ABSENT:
                raise OSError(f"cannot fetch {name} of {self._repo}: the Hugging Face Hub cannot be reached")
            return Path(cached) if isinstance(cached, str) else None
        if name not in self.names:
            return None
        with _fetching(f"{name} of {self._repo}"):
            return Path(hf_hub_download(self._repo, path, revision=self.commit, token=self._token))

    def _list(self) -> list[str] | None:
        try:
            paths = [PurePosixPath(file.path) for file in get_cached_repo_tree(self._repo, revision=self.commit)]
        except CachedRepoTreeNotFoundError:
            return None
        return [str(path.relative_to(self._subfolder)) for path in paths if path.is_relative_to(self._subfolder)]


def snapshots_folder(repo: str) -> Path:
    """It holds a folder for each cached commit. `scan_cache_dir` would read every other model's files too."""
    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots")


class _Silent(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


@contextmanager
def _fetching(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A download that breaks off raises the HTTP client's own types.
        raise OSError(f"cannot fetch {what}: {_summary(error)}") from error


def _summary(error: Exception) -> str:
    return shorten(f"{type(error).__name__}: {error}", 250)
