"""Fetches a model's files from one commit on the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import escape
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import constants, get_cached_repo_tree, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import CachedRepoTreeNotFoundError, EntryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from ..errors import summarize_error

_NEVER_PRESUMED_ABSENT = ("config.json", "generation_config.json", "chat_template.jinja")
"""Offline, the cache must hold each of these or a record that it does not exist, which `transformers` also writes.

A model without its generation config or chat template would give different text and no error.
"""


class Snapshot:
    """The commit's file list tells which files exist, so that a failed download is never mistaken for absence."""

    def __init__(
        self, repo: str, revision: str | None, subfolder: str, token: str | bool | None, role: str = "model"
    ) -> None:
        self._repo, self._subfolder, self._token = repo, PurePosixPath(subfolder), token
        config = str(self._subfolder / "config.json")
        try:
            # As in `transformers`, the config's download names the commit. A mirror's API may name one that it lacks.
            with suppress(EntryNotFoundError):
                downloaded = Path(hf_hub_download(repo, config, revision=revision, token=token))
                revision = downloaded.parents[len(self._subfolder.parts)].name
            root = snapshot_download(  # This caches the file list. Offline, it gives the cached commit.
                repo, revision=revision, allow_patterns=escape(config), token=token, tqdm_class=_NoProgressBar
            )
        except Exception as error:
            raise FileNotFoundError(
                f"the {role} {repo!r} is not a folder here, and could not be fetched from the Hugging Face Hub "
                f"(check its name and revision, your access to it and the network): {summarize_error(error)}"
            ) from error
        self.folder, self.commit = Path(root, subfolder), Path(root).name
        self.names = self._list()
        """The commit's files. It is None if the Hub cannot be reached and the cache has no file list."""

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
    """Return the folder of a model's cached commits. `scan_cache_dir` would read every other model's files too."""
    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots")


class _NoProgressBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


@contextmanager
def _fetching(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A download that breaks off raises the HTTP client's own types.
        raise OSError(f"cannot fetch {what}: {summarize_error(error)}") from error
